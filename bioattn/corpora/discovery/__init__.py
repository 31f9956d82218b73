"""Find a corpus's files and labels in directories and manifests."""
