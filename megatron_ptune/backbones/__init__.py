"""Frozen language models: one set of blocks, described and loaded per family."""
