"""The stored forms of a generation: checkpoints, and the journal that keeps them."""
