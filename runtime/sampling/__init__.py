"""Turns logits into tokens and logprobs."""
