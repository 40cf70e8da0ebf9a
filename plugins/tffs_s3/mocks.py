"""Notices moto's in-process `mock_aws`, without ever importing moto."""

import sys

from tffs.plugin import path_error


def mocked_store() -> object:
    """None outside `mock_aws`. Inside it, an object that is another one in the next test."""
    stubber = getattr(sys.modules.get("moto.core.models"), "botocore_stubber", None)
    if stubber is None or not stubber.enabled:
        return None
    accounts = getattr(sys.modules.get("moto.s3.models"), "s3_backends", {})
    return next(iter(dict(accounts).values()), stubber)


def mock_ended(url: str) -> OSError:
    """For work that outlives its mock, and would go on against the real S3."""
    return path_error(OSError, url, "This began under moto's mock_aws, which has ended")
