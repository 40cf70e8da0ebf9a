"""What s3fs offers beyond fsspec: its `info`, S3 arguments, buckets and versions."""
