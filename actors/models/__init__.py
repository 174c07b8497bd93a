"""The served models: finding, checking, loading and unloading them, and their adapters."""
