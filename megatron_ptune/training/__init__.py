"""The trainer, and what it is given: a step, a checkpointer, a validator and loggers."""
