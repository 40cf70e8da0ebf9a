"""A run in Trainer's own layout. A checkpoint is whole if it has its trainer_state.json."""

import contextlib
import re

import tffs

STATE = "trainer_state.json"


def step_of(path: str | None) -> int | None:
    found = re.search(r"(?:^|/)checkpoint-([0-9]+)/?\Z", path or "")
    return int(found[1]) if found else None


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    def checkpoint(self, step: int) -> str:
        return f"{self.path}/checkpoint-{step}"

    def is_whole(self, step: int) -> bool:
        return tffs.exists(f"{self.checkpoint(step)}/{STATE}")

    def latest(self) -> int | None:
        return next(filter(self.is_whole, self._steps()), None)

    def prune(self, limit: int, best: int | None) -> None:
        """Like Trainer, keeps the latest and the best whatever the limit."""
        steps = self._steps()
        whole = list(filter(self.is_whole, steps))
        needed = {whole[0], best}.intersection(whole)
        kept = [*needed, *(step for step in whole if step not in needed)][: max(limit, len(needed))]
        for step in steps:
            if step not in kept:
                self.remove(step)

    def remove(self, step: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            tffs.remove(f"{self.checkpoint(step)}/{STATE}")
        with contextlib.suppress(FileNotFoundError):
            tffs.rmtree(self.checkpoint(step))

    def _steps(self) -> list[int]:
        """The latest comes first. Unfinished ones are included."""
        tffs.invalidate(self.path)
        names = tffs.listdir(self.path) if tffs.exists(self.path) else []
        return sorted((step for step in map(step_of, names) if step is not None), reverse=True)
