"""Code that depends on how CPython forks, handles signals, exits and lays out `bytes`."""
