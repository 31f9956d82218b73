"""Trace a model's forward pass to find and validate its sites."""
