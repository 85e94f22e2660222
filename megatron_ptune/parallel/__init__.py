"""Ranks: their layout, megatron-core's groups, and the pipeline schedule."""
