"""Which names exist: listings, patterns, directories and removal."""
