"""Plumbing: atomic writes, the cache folder, errors, logging, progress, seeds and text files."""
