"""Decode and validate image and audio files."""
