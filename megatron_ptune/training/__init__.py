"""The loop and what it drives: optimiser, schedule, validation and logs."""
