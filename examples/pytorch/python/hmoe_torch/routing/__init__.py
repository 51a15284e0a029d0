"""Gates, capacity, losses and counts."""
