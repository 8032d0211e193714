"""Recipes that run against the forward pass: `Undo()` and `rebuild`."""
