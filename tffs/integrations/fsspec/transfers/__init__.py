"""`get`, `put`, `copy` and `mv`: which file goes where, and taking it there."""
