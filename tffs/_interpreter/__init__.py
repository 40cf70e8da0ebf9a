"""Code that depends on how CPython forks, handles signals, exits and allocates memory."""
