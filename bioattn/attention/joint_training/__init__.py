"""Train a network on two-voice mixtures together with its attention gains."""
