"""The shared training loop, with its schedules and checkpoints, and classifier training."""
