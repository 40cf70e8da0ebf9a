"""The requests that make up each operation, with the allowances for stores other than AWS."""
