"""The formats that tffs defines itself, as docs/stored-formats.md describes them."""
