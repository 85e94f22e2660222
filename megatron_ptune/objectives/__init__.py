"""What is learned. Each file in `builtin/` is one objective, and registers itself."""
