"""The names and shapes that a model has in its checkpoint."""
