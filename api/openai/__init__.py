"""OpenAI's protocols: chat and text completions, and responses."""
