"""s3:// and its alias s3a://, on AWS and compatible stores.

A call runs down `plugin`, `operations`, `session`, `transport` and `http`. `protocol` holds what
those share of S3's own terms. The allowances for stores that differ from AWS stand beside the
requests that need them, in `operations`.
"""

from tffs_s3.plugin import S3Plugin

SCHEME = "s3"

__all__ = ["SCHEME", "S3Plugin"]
