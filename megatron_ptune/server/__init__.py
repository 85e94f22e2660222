"""OpenAI's protocol over the engine."""
