"""The resolvent filter, the one Bellman residual, and the losses built on it."""
