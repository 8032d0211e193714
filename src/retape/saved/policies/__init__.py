"""Ways to keep a saved tensor."""
