"""Builds an engine or a rank: reads and probes the weights, sets the budget, and warms up."""
