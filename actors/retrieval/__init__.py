"""Embeddings and rerank: their requests, and the tokens of their rows."""
