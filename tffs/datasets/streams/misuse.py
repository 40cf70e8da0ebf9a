"""Warnings for epochs that lose samples, repeat them or repeat an order. Each says what to change.

They are not errors, since such a program still trains, and its saved states must still resume.
"""

import warnings

from tffs.datasets.drivers import DriverFacts
from tffs.datasets.order.shares import FilePart, StreamSettings, quota, size_of, worker_share
from tffs.datasets.streams.state import StreamPosition

# `samples_per_rank` never fits exactly. Leaving out or repeating this share gives no warning.
_TOLERANCE = 0.02


def check_split(settings: StreamSettings, driver: DriverFacts) -> None:
    if driver.splits_again and settings.world_size > 1:
        _warn(
            f"Accelerate splits this dataset again, so only 1 in {settings.world_size} of its "
            "samples is seen. With accelerator.prepare or Trainer, make it with rank=0, "
            "world_size=1"
        )


def check_resume(start: StreamPosition, wanted: int | None, driver: DriverFacts) -> None:
    """`wanted` is an epoch that was chosen, and has not run yet."""
    if driver.resumes_midway and wanted not in (None, start.epoch) and not driver.fit_is_midway:
        _warn(
            f"The rest of epoch {start.epoch}, which the loader's state holds, runs in place of "
            f"epoch {wanted}. Resume with set_epoch({start.epoch}), on the loader if it has one, "
            "or save once the epoch's loop has ended"
        )
    is_midway = start.yielded > 0 if driver.resumes_midway is None else driver.resumes_midway
    if is_midway and driver.reads_ahead:
        _warn(
            "The saved state counts batches that were fetched ahead and never trained on, so "
            f"this epoch skips them. {driver.reads_ahead}"
        )
    if driver.fit_is_midway and not is_midway:
        _warn(
            "Lightning resumes in the middle of an epoch, but the dataset starts it again. "
            "Use torchdata's StatefulDataLoader, or save at an epoch's end"
        )


def check_quota(settings: StreamSettings, of_rank: list[FilePart], count: int, size: float) -> None:
    """This worker has found `count` samples in `size` bytes of its share."""

    def held_and_due(worker: int) -> tuple[int, int]:
        other = settings._replace(worker=worker)
        held = round(size_of(worker_share(of_rank, other)) * count / size) if size else 0
        return held, quota(other) or 0

    held, due = held_and_due(settings.worker)
    if abs(held - due) <= max(held * _TOLERANCE, 1):
        return
    workers = [held_and_due(worker) for worker in range(settings.num_workers or 1)]
    total = sum(held for held, _ in workers)
    missed = sum(max(held - due, 0) for held, due in workers)
    repeated = sum(max(due - held, 0) for held, due in workers)
    _warn(
        f"With samples_per_rank={settings.samples_per_rank}, rank {settings.rank} leaves out about "
        f"{missed / (total or 1):.0%} of its {total} or so samples, and repeats about {repeated}: "
        f"worker {settings.worker} has about {held}, and must give {due}. Set it to the samples "
        "that a rank has, and use more shards of equal counts, or fewer workers"
    )


def warn_same_order(epoch: int) -> None:
    _warn(
        f"The dataset repeats the order of epoch {epoch}. Call dataset.set_epoch(n) before each "
        "epoch. After a state that was saved once its loop had ended, go on with the next epoch"
    )


def warn_set_late(running: int, chosen: int) -> None:
    _warn(
        f"set_epoch({chosen}) came after the iteration had begun, so it ran in the order of epoch "
        f"{running}. Call it before iter(), a loader's state_dict() and accelerator.prepare"
    )


def warn_epoch_unknown() -> None:
    _warn(
        "The loader's state does not say which epoch it is in, so it resumes in epoch 0. Call "
        "set_epoch(n) first, on the loader if it has one"
    )


def warn_overridden(chosen: int, epoch: int) -> None:
    _warn(
        f"Accelerate replaces the dataset's epoch {chosen} with its own count, {epoch}. Call "
        f"set_epoch({chosen}) on the prepared loader"
    )


def warn_state_dropped(saved: int, epoch: int) -> None:
    _warn(
        f"set_epoch({epoch}) drops the loaded state of epoch {saved}. To resume, call "
        f"set_epoch({saved}) instead, on the loader if it has one"
    )


def warn_trainer_restarts(step: int, epoch: int) -> None:
    _warn(
        f"Trainer cannot tell which epoch step {step} is in, so it resumes at the start of epoch "
        f"{epoch}, and may repeat samples in their old order. Give the dataset a __len__"
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
