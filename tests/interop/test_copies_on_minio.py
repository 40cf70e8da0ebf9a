"""MinIO enforces signatures, part sizes and the limit on metadata, as moto does not."""

from tests.plugins.s3.operations.test_copies import *  # noqa: F403
from tests.support.wire import connect, plain_proxy, transport

__all__ = ["connect", "plain_proxy", "transport"]
