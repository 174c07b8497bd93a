"""Tool calls: their declarations, each family's syntax, its grammar, and reading it back."""
