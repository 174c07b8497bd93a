"""Settings, their TOML form, and presets."""
