"""Shared infrastructure: errors, logging, validation, plugins, the cache and devices."""
