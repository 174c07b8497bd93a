"""Synchronous MLX work: models, the packed forward, KV memory and sampling."""
