"""Export a sweep's result for a paper: a table of its trials, and a description of its methods."""
