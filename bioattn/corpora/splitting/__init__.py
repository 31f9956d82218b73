"""Split a corpus into fit and test items, with duplicates and related items on one side."""
