"""What a nested state is made of, and the one walk over it."""
