"""Loading mlx-lm's models and running packed tokens through them."""
