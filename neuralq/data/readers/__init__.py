"""Reading log files, as loggers and spreadsheets save them."""
