"""The command line: a config becomes objects of the Python API."""
