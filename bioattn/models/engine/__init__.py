"""Executors that run a backbone, eagerly or as a fused graph. To them, attention is an edit at a point."""
