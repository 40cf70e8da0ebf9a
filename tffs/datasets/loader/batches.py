"""Turns fetched samples into a batch: decodes each, transforms it, and collates them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tffs.datasets.loader.images import is_damaged_image
from tffs.datasets.loader.seeding import seed_generators
from tffs.datasets.sources.source import RawSample
from tffs.errors import CorruptFileError

Seed = tuple[int, ...]
"""What seeds a sample besides its own key: the loader's seed and the epoch."""


class BatchResult(NamedTuple):
    batch: Any
    samples: int
    damage: list[CorruptFileError]


class BatchMaker(NamedTuple):
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    user_parsers: Sequence[Callable[[Any], Any]]

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None or self.collate_fn is not None or bool(self.user_parsers)

    def make(self, raw_samples: list[RawSample], seed: Seed) -> BatchResult:
        """Reseeds the global generators, if it runs the user's code."""
        sound, samples, damage = [], [], []
        is_seeded = self.transform is not None or bool(self.user_parsers)
        for raw in raw_samples:
            if is_seeded:
                seed_generators(seed, raw.key)
            try:
                samples.append(self._transformed(raw))
                sound.append(raw)
            except CorruptFileError as error:
                damage.append(error.with_traceback(None))
        if self.collate_fn is None or not samples:
            return BatchResult(samples, len(samples), damage)
        seed_generators(seed, [raw.key for raw in sound])
        try:
            return BatchResult(self.collate_fn(samples), len(sound), damage)
        except Exception as error:
            if (cause := _damage_in(error)) is None:
                raise
            if len(sound) == 1:
                return BatchResult([], 0, [*damage, sound[0].error(cause)])
            # Each is made anew and alone, since collate_fn may have changed the samples.
            found = [self._damage_of(raw, seed) for raw in sound]
            if not any(found):
                raise
        rest = self.make([raw for raw, own in zip(sound, found, strict=True) if not own], seed)
        return rest._replace(damage=[*damage, *filter(None, found), *rest.damage])

    def _damage_of(self, raw: RawSample, seed: Seed) -> CorruptFileError | None:
        with contextlib.suppress(Exception):  # A collate_fn may refuse a batch of one.
            return next(iter(self.make([raw], seed).damage), None)
        return None

    def _transformed(self, raw: RawSample) -> Any:
        is_decoded = False
        try:
            sample, is_decoded = raw.decode(), True
            return sample if self.transform is None else self.transform(sample)
        except Exception as error:
            if isinstance(error, CorruptFileError) and not is_decoded:
                raise  # It says where the sample lies.
            if (cause := _damage_in(error)) is not None:
                raise raw.error(cause) from None
            step = "The transform" if is_decoded else "The dataset"
            located = raw.error(f"{step} failed on a sample")
            error.add_note(f"{located.strerror}: {located.filename!r}")
            raise


def _damage_in(error: Exception) -> str | None:
    """The cause, if the error is the sample's fault and not the program's."""
    if isinstance(error, CorruptFileError):
        return str(error)
    return f"An image does not decode: {error}" if is_damaged_image(error) else None
