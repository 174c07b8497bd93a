"""Guesses at a row's next tokens. The batch verifies them, so they never change the output."""
