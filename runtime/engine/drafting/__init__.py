"""Runs a draft model or a draft head for the rows that want drafts."""
