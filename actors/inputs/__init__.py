"""Checks a request and prepares all that its actors need."""
