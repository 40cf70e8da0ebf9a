"""tffs behind the interfaces of other libraries."""
