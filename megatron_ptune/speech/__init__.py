"""Recordings as an input: finding them, and the frozen encoder that embeds them."""
