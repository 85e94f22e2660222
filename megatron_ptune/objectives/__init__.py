"""What is learned. An objective owns its loss, normaliser and scores."""
