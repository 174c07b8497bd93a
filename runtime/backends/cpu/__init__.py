"""Fast kernels for MLX's Linux CPU build."""
