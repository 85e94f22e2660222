"""Attention over a packed run of tokens, in memory that is linear in the rows' lengths."""
