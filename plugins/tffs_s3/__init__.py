"""s3:// and its alias s3a://, on AWS and compatible stores."""

from tffs_s3.plugin import S3Plugin

SCHEME = "s3"

__all__ = ["SCHEME", "S3Plugin"]
