"""Refuses set-ups in which a loader or trainer would lose samples, or repeat them or an order."""

from tffs.datasets.drivers import DriverFacts
from tffs.datasets.order.shares import StreamSettings
from tffs.datasets.streams.epochs import Schedule
from tffs.datasets.streams.state import StreamPosition


def check_split(settings: StreamSettings, driver: DriverFacts) -> None:
    if driver.splits_again and settings.world_size > 1:
        raise RuntimeError(
            f"Accelerate would split this dataset again, and see only 1 in {settings.world_size} "
            "of its samples. With accelerator.prepare or Trainer, make it with rank=0, "
            "world_size=1. Or leave the loader out of prepare and set samples_per_rank, or use "
            "tffs.datasets.Loader"
        )


def check_choice(
    epoch: int, before: Schedule, settings: StreamSettings, driver: DriverFacts
) -> None:
    """For a call of `set_epoch`, which may come from Accelerate or Trainer."""
    if driver.trainer_progress > epoch + 1:
        raise RuntimeError(
            f"The checkpoint is from epoch {int(driver.trainer_progress)}, but Trainer would "
            f"resume in epoch {epoch}. Give the dataset a __len__ and keep the batch size, or "
            "accept repeated samples with ignore_data_skip=True"
        )
    if not (driver.counts_epochs and settings.shuffle) or driver.evaluates:
        return
    if before.is_fresh and before.upcoming > epoch:
        raise RuntimeError(
            f"Accelerate would replace the dataset's epoch {before.upcoming} with its own count, "
            f"{epoch}. Call set_epoch({before.upcoming}) on the prepared loader"
        )
    if before.used == epoch:
        raise RuntimeError(
            f"Accelerate would repeat the order of epoch {epoch}, since this loader did not run "
            "it to its end. Call set_epoch(n) on the prepared loader before each epoch"
        )


def check_resume(start: StreamPosition, driver: DriverFacts) -> None:
    is_midway = start.yielded > 0 if driver.resumes_midway is None else driver.resumes_midway
    if is_midway and driver.reads_ahead:
        raise RuntimeError(
            "The saved state counts batches that were fetched ahead and never trained on, so "
            f"this epoch would skip them. Resume from an epoch's end. To save in the middle, "
            f"{driver.reads_ahead}, or use tffs.datasets.Loader"
        )
    if driver.fit_is_midway and not is_midway:
        raise RuntimeError(
            "Lightning resumes in the middle of an epoch, but the dataset would start it again. "
            "Resume from an epoch's end. To save in the middle, use torchdata's "
            "StatefulDataLoader, a dataset with a __len__ and no estimated_stepping_batches, or "
            "tffs.datasets.Loader"
        )


def check_loader_state(
    saved: int | None,
    epoch: int,
    chosen: int | None,
    settings: StreamSettings,
    driver: DriverFacts,
    *,
    is_told: bool,
) -> None:
    """For a StatefulDataLoader, which applies its state only after `set_epoch` has been called.

    The pass runs `epoch`. `is_told` is whether anything but Accelerate's count has chosen one.
    """
    if driver.resumes_midway is None or driver.fit_is_midway:
        return
    if saved is None:  # A wrapper hides the state, so the loader replays the epoch.
        if settings.shuffle and not is_told and not epoch and driver.fit_epoch is None:
            raise RuntimeError(
                "The loader's state does not say which epoch it is in. Call set_epoch(n) first, "
                "on the prepared loader if there is one, with 0 for the first epoch"
            )
        is_own_loop = driver.fit_epoch is None and not driver.counts_epochs
        if settings.shuffle and not driver.resumes_midway and is_own_loop:
            raise RuntimeError(
                f"The loader would use up epoch {epoch} to replay a state whose loop had ended. "
                "Do not load such a state, or have the wrapper around the dataset pass on "
                "state_dict and load_state_dict"
            )
    elif epoch != saved:
        if driver.gives_nothing:
            raise RuntimeError(
                f"The loader's state is from the last batch of epoch {saved}, so it would give "
                f"nothing in epoch {epoch}. Resume with set_epoch({saved}), or from a state that "
                "was saved once the epoch's loop had ended"
            )
    elif chosen is None or not (settings.shuffle or is_told):
        return
    elif driver.resumes_midway and chosen != saved:
        raise RuntimeError(
            f"The rest of epoch {saved}, which the loader's state holds, would run in place of "
            f"epoch {chosen}. Resume with set_epoch({saved}), on the prepared loader if any"
        )
    elif not driver.resumes_midway and chosen <= saved and driver.fit_epoch is None:
        raise RuntimeError(
            f"The loader's state is from the end of epoch {saved}, so it would run epoch {chosen} "
            f"again. Go on with set_epoch({saved + 1}), on the prepared loader if there is one"
        )
