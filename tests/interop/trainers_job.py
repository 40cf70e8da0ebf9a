"""Trains on a streaming dataset or a Loader under each driver, stops at every step, and resumes.

`python -m tests.interop.trainers_job FOLDER` is one of two ranks. Each writes FOLDER/RANK.json,
which has for each run the samples of each epoch, and its error or warnings.
"""

import copy
import json
import os
import sys
import warnings
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tffs.datasets
from tffs.datasets import IndexedDataset, LineDataset, Loader

SAMPLES, BATCH, EPOCHS = 24, 4, 3
WHOLE = {"rank": 0, "world_size": 1}


class SizedLines(LineDataset):
    def __len__(self):
        return SAMPLES


def collate(lines):
    return torch.tensor([int(line) for line in lines])


class Runs:
    """Collects what each run saw. Warnings go through a file, so that the workers' arrive too."""

    def __init__(self, folder, name):
        self.folder = Path(folder)
        self.results = {}
        self._log = self.folder / f"{name}.log"
        self._log.touch()
        warnings.simplefilter("always")
        warnings.showwarning = self._note

    def dataset(self, kind=LineDataset, **options):
        return kind(f"{self.folder}/*.txt", shuffle=True, shuffle_buffer=5, **options)

    def loader(self, batch_size=BATCH, collate_fn=collate):
        dataset = IndexedDataset(f"{self.folder}/*.txt", index_dir=self.folder / "index")
        return Loader(dataset, batch_size=batch_size, shuffle=True, collate_fn=collate_fn)

    def add(self, name, batches):
        """`batches` has (epoch, samples) pairs, or is a function that gives them or is refused."""
        epochs = [[] for _ in range(EPOCHS)]
        try:
            for epoch, samples in batches() if callable(batches) else batches:
                epochs[epoch] += samples
        except (RuntimeError, ValueError) as error:
            self._log.write_text(f"Refused: {error}")
        self.results.setdefault(name, []).append((epochs, self._log.read_text()))
        self._log.write_text("")

    def _note(self, message, category, filename, *details):
        if Path(filename).is_relative_to(Path(tffs.datasets.__file__).parent):
            with self._log.open("a") as log:
                print(message, file=log)


def loop(loader, first=0, set_epoch=None):
    for epoch in range(first, EPOCHS):
        if set_epoch:
            set_epoch(epoch)
        for batch in loader:
            yield epoch, batch.tolist()


def stops_in_epoch_1(loader, set_epoch=None):
    """The batches so far and the loader's state, after each batch."""
    seen, stops = [], []
    for epoch, samples in loop(loader, 0, set_epoch):
        seen.append((epoch, samples))
        if epoch == 1:
            stops.append((list(seen), copy.deepcopy(loader.state_dict())))
    return stops


def with_stateful_loader(runs, workers):
    def make():
        return StatefulDataLoader(runs.dataset(), BATCH, collate_fn=collate, num_workers=workers)

    loader = make()
    stops = stops_in_epoch_1(loader, loader.dataset.set_epoch)
    for step, (seen, state) in enumerate(stops, 1):
        for name, first, is_set in [("same", 1, True), ("next", 2, True), ("unset", 1, False)]:
            loader = make()
            loader.load_state_dict(state)
            rest = loop(loader, first, is_set and loader.dataset.set_epoch)
            runs.add(f"{name}, last batch" if step == len(stops) else name, chain(seen, rest))

    loader = make()
    seen, state = [(0, batch.tolist()) for batch in loader], loader.state_dict()
    for name, first, is_set in [("same", 0, True), ("next", 1, True), ("unset", 1, False)]:
        loader = make()
        loader.load_state_dict(state)
        rest = loop(loader, first, is_set and loader.dataset.set_epoch)
        runs.add(f"{name}, ended", chain(seen, rest))


def with_lightning(runs):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tffs.integrations.lightning import Checkpoints

    class Model(lightning.LightningModule):
        def __init__(self, seen):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), seen

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch.tolist()))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class SetsEpoch(Model):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    class Estimates(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    def fit(loader, seen, checkpoint=None, callbacks=(), model=Model):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            logger=False,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model(seen), loader, ckpt_path=checkpoint)
        return seen

    def saving_in(folder):
        return [
            ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1),
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ]

    def make(loader, kind, **options):
        return loader(runs.dataset(kind), BATCH, collate_fn=collate, **options)

    persistent = {"num_workers": 2, "persistent_workers": True}
    runs.add("whole", fit(make(DataLoader, LineDataset, **persistent), []))
    steps, callback = SAMPLES // BATCH, partial(Checkpoints, runs.folder / "none", save_top_k=0)
    for name, made in [
        ("plain", partial(make, DataLoader, LineDataset)),
        ("stateful", partial(make, StatefulDataLoader, LineDataset)),
        ("sized", partial(make, StatefulDataLoader, SizedLines)),
        ("workers", partial(make, StatefulDataLoader, SizedLines, **persistent)),
    ]:
        folder = runs.folder / name
        runs.add("whole", seen := fit(made(), [], None, saving_in(folder)))
        middles = [2] if name == "workers" else [1, steps - 1]
        stops = [(name, steps + step, f"step={steps + step}") for step in middles]
        stops += [(f"{name}, last step", 2 * steps, f"step={2 * steps}")]
        for run, step, file in [*stops, ("epoch's end", steps, "epoch=0")]:
            path = folder / f"{file}.ckpt"
            runs.add(run, partial(fit, made(), seen[:step], path))
            runs.add(f"{run}, callback", partial(fit, made(), seen[:step], path, [callback()]))

    for name, callbacks in [("set once", []), ("set once, callback", [callback()])]:
        loader = make(DataLoader, SizedLines)
        loader.dataset.set_epoch(5)  # Lightning leaves each pass at its length, as a look would.
        runs.add(name, partial(fit, loader, [], None, callbacks))

    seen = fit(make(DataLoader, SizedLines), [])
    for run, step, file, model, callbacks in [
        ("told", steps, "epoch=0", SetsEpoch, []),
        ("estimated", steps, "epoch=0", Estimates, []),
        ("estimated, callback", steps, "epoch=0", Estimates, [callback()]),
        ("estimated, midway", 8, "step=8", Estimates, [callback()]),
    ]:
        loader, path = make(StatefulDataLoader, SizedLines), runs.folder / f"sized/{file}.ckpt"
        runs.add(run, partial(fit, loader, seen[:step], path, callbacks, model))


def with_accelerate(runs):
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

    def prepare(dataset, dispatch, *, stateful=False, workers=0):
        config = DataLoaderConfiguration(
            dispatch_batches=dispatch, use_stateful_dataloader=stateful
        )
        loader = DataLoader(dataset, BATCH, collate_fn=collate, num_workers=workers)
        return Accelerator(cpu=True, dataloader_config=config).prepare(loader)

    for dispatch in (True, False):
        runs.add("split twice", loop(prepare(runs.dataset(), dispatch, workers=1)))
        runs.add("whole", list(loop(prepare(runs.dataset(**WHOLE), dispatch, workers=1))))
        stops = stops_in_epoch_1(prepare(runs.dataset(**WHOLE), dispatch, stateful=True))
        for step, (seen, state) in enumerate(stops, 1):
            for where in ("loader", "dataset", "nowhere"):
                loader = prepare(dataset := runs.dataset(**WHOLE), dispatch, stateful=True)
                loader.load_state_dict(copy.deepcopy(state))
                set_epoch = {"loader": loader.set_epoch, "dataset": dataset.set_epoch}.get(where)
                name = f"{'dispatched' if dispatch else 'sharded'}, set on {where}"
                if step < len(stops) and dispatch and torch.distributed.get_rank():
                    runs.add(name, [])  # Rank 0 is refused before it sends anything.
                elif step < len(stops):
                    runs.add(name, chain(seen, loop(loader, 1, set_epoch)))
                elif where == "loader":
                    runs.add("last step", chain(seen, loop(loader, 2, set_epoch)))

        seen = list(islice(loop(prepare(runs.dataset(**WHOLE), dispatch)), 2))
        # A dispatcher would refuse on the one rank that reads, and leave the other waiting.
        for name, is_set in [("skipped", True), ("skipped, unset", False)][: 2 - dispatch]:
            loader = prepare(runs.dataset(**WHOLE), dispatch)
            rest = [(0, batch.tolist()) for batch in skip_first_batches(loader, 2)]
            runs.add(name, chain(seen, rest, loop(loader, 1, is_set and loader.set_epoch)))

    def registered(batch_size):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(runs.loader(batch_size))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    (accelerator, loader), seen = registered(BATCH), []
    for step in loop(loader):
        seen.append(step)
        if len(seen) == len(loader) + 1:
            accelerator.save_state(runs.folder / "accelerate")
    runs.add("Loader", seen)
    accelerator.wait_for_everyone()
    accelerator, resumed = registered(3)
    accelerator.load_state(runs.folder / "accelerate")
    runs.add("Loader", [*seen[: len(loader) + 1], *loop(resumed, 1)])


def with_own_ranks(runs, rank, early):
    """`early` was made with a seed of each rank's own, before there was a process group."""

    def batches(dataset, workers=0):
        return loop(DataLoader(dataset, BATCH, collate_fn=collate, num_workers=workers))

    def three(**options):
        return LineDataset([f"{runs.folder}/{first}.txt" for first in (0, 6, 12)], **options)

    runs.add("equal shares", batches(runs.dataset(), 1))
    runs.add("three shards", batches(three(), 1))
    runs.add("own seeds", lambda: batches(runs.dataset(seed=42 + rank)))
    runs.add("own seeds", batches(early, 1))
    runs.add("own files", lambda: batches(LineDataset(f"{runs.folder}/{6 * rank}.txt")))
    assert len(list(batches(three(samples_per_rank=8)))) == 2 * EPOCHS
    with torch.no_grad():
        assert len(list(three())) == (12, 6)[rank]


def with_trainer(runs):
    import transformers

    steps = SAMPLES // BATCH // 2

    class Model(torch.nn.Linear):
        def forward(self, samples):
            self.seen.append((len(self.seen) // steps, samples.tolist()))
            return {"loss": super().forward(torch.ones(1)).sum()}

    class LoaderTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return runs.loader(collate_fn=self.data_collator)

        def get_resumed_dataloader(self, loader, batches):
            path = f"{self.args.output_dir}/checkpoint-{self.state.global_step}/loader.json"
            loader.load_state_dict(json.loads(Path(path).read_text()))
            return loader

    class SaveLoader(transformers.TrainerCallback):
        def on_save(self, args, state, control, train_dataloader, **others):
            if args.should_save:
                path = f"{args.output_dir}/checkpoint-{state.global_step}/loader.json"
                Path(path).write_text(json.dumps(train_dataloader.state_dict()))

    def train(dataset, seen, checkpoint=None):
        model = Model(1, 1)
        model.seen = seen
        arguments = transformers.TrainingArguments(
            str(runs.folder / "trainer"),
            max_steps=EPOCHS * steps,
            per_device_train_batch_size=BATCH,
            save_strategy="no" if checkpoint else "steps",
            save_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        kind = LoaderTrainer if dataset is None else transformers.Trainer
        trainer = kind(model, arguments, lambda lines: {"samples": collate(lines)}, dataset)
        if dataset is None:
            trainer.add_callback(SaveLoader)
        trainer.train(checkpoint)
        return seen

    runs.add("split twice", partial(train, runs.dataset(), []))
    for name, kind in [("Trainer", LineDataset), ("Trainer, sized", SizedLines)]:
        runs.add("whole", seen := train(runs.dataset(kind, **WHOLE), []))
        for step in (1, *range(steps, 2 * steps + 1)):
            checkpoint = f"{runs.folder}/trainer/checkpoint-{step}"
            resumed = partial(train, runs.dataset(kind, **WHOLE), seen[:step], checkpoint)
            runs.add(name if step > steps else "Trainer, first epoch", resumed)

    runs.add("Loader", seen := train(None, []))
    torch.distributed.barrier()
    for step in range(steps + 1, 2 * steps + 1):
        assert train(None, seen[:step], f"{runs.folder}/trainer/checkpoint-{step}") == seen


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(os.environ["RANK"])
    runs = Runs(folder, rank)
    early = runs.dataset(seed=rank)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with_own_ranks(runs, rank, early)
    with_accelerate(runs)
    with_trainer(runs)
    Path(folder, f"{rank}.json").write_text(json.dumps(runs.results))
    torch.distributed.destroy_process_group()
