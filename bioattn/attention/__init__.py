"""The observer, attention mechanisms, recordings and joint training."""
