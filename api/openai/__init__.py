"""OpenAI's chat and text completion protocols."""
