"""Draw every panel that saved results support, and an A0 poster of the most important ones."""
