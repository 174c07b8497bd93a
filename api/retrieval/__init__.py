"""The routes for embeddings and rerank."""
