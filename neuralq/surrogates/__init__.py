"""A plant fitted to a log, with siblings that show how uncertain it is."""
