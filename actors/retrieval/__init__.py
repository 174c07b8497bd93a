"""Embeddings and rerank: their requests, their tokens, and the actor that runs their rows."""
