"""Examine the data, fit a surrogate, learn candidates, choose one, check it."""
