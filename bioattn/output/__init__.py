"""Write and read results. docs/results.md describes the files."""
