"""A memory and a frozen policy: the thing that is simulated, judged and exported."""
