"""Recordings: cleaning them, and cutting them into folds and windows."""
