"""A model's chat format: prompts from messages, and reasoning, content and calls from replies."""
