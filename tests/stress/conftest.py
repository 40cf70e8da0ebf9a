"""The long tests run against MinIO, as the interop tests do."""

from tests.interop.conftest import bucket, minio, minio_tls  # noqa: F401
