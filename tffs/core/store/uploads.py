"""A plugin's upload, with each call made as a request."""

from collections.abc import Callable, Sequence

from tffs.core.runtime import TaskGroup
from tffs.core.store.attempts import Request
from tffs.core.store.requests import Requests
from tffs.plugin import Stat, Upload
from tffs.plugin.attempts import Attempt, running


class StoreUpload:
    """`invalidate` makes the caches forget the target. It is None for a local file."""

    def __init__(
        self,
        requests: Requests,
        upload: Upload,
        path: str,
        invalidate: Callable[[], None] | None,
        *,
        may_hedge: bool,
    ) -> None:
        self.path = path
        self.is_local = invalidate is None
        self.parallel = upload.parallel
        self.part_size = upload.part_size
        self._requests = requests
        self._upload = upload
        self._invalidate = invalidate
        self._may_hedge = may_hedge

    def write(
        self, tasks: TaskGroup, index: int, offset: int, pieces: Sequence[memoryview]
    ) -> None:
        request = self._request("write", tasks)
        request.size = sum(map(len, pieces))
        request.span = (offset, offset + request.size)
        request.may_hedge, request.upload = self._may_hedge, self._upload
        self._requests.send(request, self._upload.write_pieces, index, pieces)

    def copy_part(self, tasks: TaskGroup, step: Callable[[], None]) -> None:
        self._requests.send(self._request("copy", tasks), step)

    def publish(self, tasks: TaskGroup, whole: memoryview | None) -> Stat:
        """Publish the parts, or else the `whole` file. Never hedged: a loser could land late."""
        request = self._request("write", tasks)
        try:
            if whole is None:
                return self._requests.send(request, self._upload.commit)
            request.size = len(whole)
            return self._requests.send(request, self._upload.put, whole)
        finally:
            if self._invalidate is not None:
                self._invalidate()  # Even a request that raised may have landed.

    def abort(self) -> None:
        request = Request("delete", self.path, count=0, waits_out_outages=False)
        self._requests.send(request, self._upload.abort)

    def abort_in_one_try(self, timeout: float) -> None:
        """For interpreter exit, which must not wait for retries or for a free connection."""
        try:
            running.attempt = Attempt(timeout)
            self._upload.abort()
        finally:
            running.attempt = None

    def _request(self, operation: str, tasks: TaskGroup) -> Request:
        return Request(operation, self.path, int(not self.is_local), tasks)
