"""What judges the answers of a task that learns from feedback: its start, or a reward."""
