"""What a controller remembers, and the scaling of the state that this gives."""
