"""The map-style datasets, each with a source that fetches its samples by number."""
