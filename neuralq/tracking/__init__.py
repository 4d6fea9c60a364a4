"""Linear design for a controller that chooses its input's change: weights, observers, guards and a schedule."""
