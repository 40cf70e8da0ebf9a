"""Fits Trainer's loops to a Loader, which shares out its own samples and knows its own place."""

import contextlib
import copy
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from tffs.datasets import Loader
from tffs.integrations.transformers.run_folder import STATE

_KEY = "tffs.Loader"  # In `stateful_callbacks`, which Trainer saves in trainer_state.json.


class LoaderMixin:
    """In `class MyTrainer(LoaderMixin, Trainer)`, any dataset may be a Loader.

    The Loader's own batch size, order and workers apply. One with no `collate_fn` gets the
    `data_collator`. Training resumes at any world size and batch size. An evaluation counts each
    sample once, but on several ranks `compute_metrics` does not get them in the dataset's order.
    """

    args: Any
    _epochs: "_Epochs | None" = None
    _evaluation: "_Evaluation | None" = None

    def train(self: Any, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        train = partial(super().train, resume_from_checkpoint, *others, **options)  # type: ignore[misc]
        loader, checkpoint = self.train_dataset, resume_from_checkpoint
        if not isinstance(loader, Loader):
            return train()
        if not loader._pad and self.args.world_size > 1:
            raise ValueError("Ranks must take equally many steps, so train without pad=False")
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        epochs = _Epochs(loader, checkpoint)
        self.callback_handler.callbacks.insert(0, epochs)  # The others read the epoch that it sets.
        try:
            with _replaced(self, _epochs=epochs), _collating(loader, self.data_collator):
                return train()
        finally:
            self.remove_callback(epochs)

    def get_train_dataloader(self) -> Any:
        return super().get_train_dataloader() if self._epochs is None else self._epochs  # type: ignore[misc]

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._epochs is None:
            return super().set_initial_training_values(args, dataloader)  # type: ignore[misc]
        return self._epochs.start(args)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._epochs is None:
            return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]
        return dataloader

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if isinstance(dataset, Loader):
            return dataset
        return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        if self.args.world_size > 1:
            raise ValueError("Several ranks would predict out of order. Pass a dataset, no Loader")
        return test_dataset

    def evaluation_loop(self: Any, dataloader: Any, *others: Any, **options: Any) -> Any:
        loop = super().evaluation_loop  # type: ignore[misc]
        if not isinstance(dataloader, Loader):
            return loop(dataloader, *others, **options)
        if self._epochs is not None and dataloader is self._epochs.loader:
            raise ValueError("Training is using this Loader. Make another to evaluate with")
        batches = _Evaluation(dataloader, self.accelerator)
        # Each rank's loss is then its own batch's, and Trainer does not repeat it.
        args, compute = copy.copy(self.args), self.compute_metrics
        args.per_device_eval_batch_size, args.average_tokens_across_devices = 1, False
        if compute and args.batch_eval_metrics:
            compute = partial(batches.compute_metrics, compute)
        with (
            _replaced(self, args=args, compute_metrics=compute),
            _replaced(self, _evaluation=batches, gather_function=batches.gather),
            _replaced(dataloader, _pad=True),
            _collating(dataloader, self.data_collator),
        ):
            return loop(batches, *others, **options)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        loss, *rest = super().prediction_step(*arguments, **options)  # type: ignore[misc]
        if loss is not None and self._evaluation is not None:
            loss = loss.repeat(self._evaluation.samples or 1)
        return loss, *rest


class _Epochs(TrainerCallback):  # type: ignore[misc]
    """What Trainer iterates over, and the callback that puts the loader's state in Trainer's.

    Trainer finds its place by dividing its step by an epoch's steps, which is wrong once the size
    has changed. So it is told of epochs too long to reach the end of, and the loader ends each.
    """

    def __init__(self, loader: Loader, checkpoint: str | None) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self._checkpoint, self._first_epoch = checkpoint, 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(self._first_epoch + epoch)

    def start(self, args: Any) -> tuple[int, ...]:
        """Puts the loader in its place, and returns what `set_initial_training_values` does."""
        loader, accumulated = self.loader, args.gradient_accumulation_steps
        if not len(loader):
            raise ValueError(f"{loader!r} has no batch to train on")
        step = self._resume(args.ignore_data_skip)
        self._first_epoch = loader.state_dict()["epoch"]
        per_epoch = math.ceil(len(loader) / accumulated)
        left = math.ceil(loader._batches_left() / accumulated)
        done = (self._first_epoch + 1) * per_epoch - left  # As if all steps had today's size.
        last = args.max_steps
        if last < 0:
            last = step + math.ceil(args.num_train_epochs * per_epoch) - done
        epochs = math.ceil((done + last - step) / per_epoch) if last > step else 0
        size = loader.batch_size * accumulated * loader._rank()[1]
        endless = step + per_epoch + 1
        return epochs, endless, len(self.dataset), last * size, size, endless * accumulated, last

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks[_KEY] = self.loader.state_dict()
        state.epoch = saved["epoch"] + 1 - self.loader._batches_left() / len(self.loader)
        control.should_epoch_stop |= saved["ended"]

    def _resume(self, starts_epoch_again: bool) -> int:
        """Returns the steps that have been taken."""
        state = TrainerState()
        if self._checkpoint:
            state = TrainerState.load_from_json(os.path.join(self._checkpoint, STATE))
        if starts_epoch_again or not state.global_step:
            self.loader.set_epoch(int(state.epoch or 0))
            return int(state.global_step)
        try:
            self.loader.load_state_dict(state.stateful_callbacks.get(_KEY))
        except ValueError as error:
            error.add_note(f"To start the epoch of {self._checkpoint} again, set ignore_data_skip")
            raise
        return int(state.global_step)


class _Evaluation:
    """Ranks have unequal batches, and one with none gets a repeated sample that must not count."""

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self._loader, self.dataset, self._accelerator = loader, loader.dataset, accelerator
        self.samples, self._is_last = 0, False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(0)  # A random transform must be the same in every evaluation.
        total = self._loader.stats()["samples"]
        for number, batch in enumerate(self._loader, 1):
            before, total = total, self._loader.stats()["samples"]
            self.samples, self._is_last = int(total - before), number == len(self)
            yield batch

    def gather(self, values: Any) -> Any:
        return recursively_apply(self._gather_rows, values, error_on_other_type=True)

    def compute_metrics(self, compute: Any, prediction: Any, compute_result: bool) -> Any:
        """Trainer knows the last batch only of Accelerate's loaders."""
        return compute(prediction, compute_result=self._is_last)

    def _gather_rows(self, tensor: Any) -> Any:
        accelerator, rows = self._accelerator, torch.atleast_1d(tensor)
        counts = accelerator.gather(torch.tensor([self.samples and len(rows)], device=rows.device))
        parts = accelerator.gather(accelerator.pad_across_processes(rows)).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _collating(loader: Loader, collator: Any) -> contextlib.AbstractContextManager[None]:
    """Inside the loader, the collator runs in the workers, and its random numbers are seeded."""
    return _replaced(loader, _collate_fn=loader._collate_fn or collator)


@contextlib.contextmanager
def _replaced(target: object, **attributes: object) -> Iterator[None]:
    old = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(old)
