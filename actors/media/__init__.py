"""Images in requests: where they come from, and what a model takes in their place."""
