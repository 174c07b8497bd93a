"""Fast matrix products for MLX's Linux CPU build."""
