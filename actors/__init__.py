"""The request actors, the batch actor, and the Runtime that supervises them."""
