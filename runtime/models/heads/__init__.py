"""Draft heads: small networks that guess the next tokens from a model's hidden states."""
