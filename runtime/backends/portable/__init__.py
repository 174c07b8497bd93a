"""The backend made of ordinary MLX operations, which runs on any device."""
