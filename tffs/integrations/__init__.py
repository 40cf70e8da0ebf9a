"""fsspec and PyTorch."""
