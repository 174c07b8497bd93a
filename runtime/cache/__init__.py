"""KV memory: who holds what, what it costs, and how attention reads it."""
