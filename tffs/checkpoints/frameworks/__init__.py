"""Conversions between NumPy's arrays and the tensors of torch and JAX."""
