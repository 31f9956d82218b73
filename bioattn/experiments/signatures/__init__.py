"""Signatures of attention: classic experiments, one module each, and the code that runs and scores them."""
