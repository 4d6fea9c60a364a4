"""The page that an engineer signs. It describes a result, and decides nothing."""
