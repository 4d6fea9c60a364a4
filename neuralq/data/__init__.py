"""Recordings: reading them, cleaning them, and cutting them into histories and windows."""
