"""Answering requests: the engine and its parts, and batch prediction on top of it."""
