"""Q-functions: linear bases and networks, each yielding a value, an advantage and a slack."""
