"""Train a network from scratch with and without an attention module, over paired seeds."""
