"""S3's own terms, as plain values and functions that make no request."""
