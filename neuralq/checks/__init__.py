"""Checks on the data and on the closed loop. A check trains nothing and changes nothing."""
