"""Using tuned prompts: the engine, and generate, predict and evaluate on top of it."""
