"""Options, sweeps, signatures and the training of modules from scratch."""
