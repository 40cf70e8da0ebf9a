"""A Loader resumes under Lightning with `Checkpoints`. Without it, it is right or refused."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tffs.datasets import IndexedDataset, Loader
from tffs.integrations.lightning import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = list("012345")
REFUSED = r"Use tffs\.integrations\.lightning\.Checkpoints"


class Model(lightning.LightningModule):
    """Notes each step and validation. At step `stop` it sets should_stop, and at `fail` raises."""

    def __init__(self, estimates=False, stop=None, fail=None):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []
        self.estimates, self.stop, self.fail = estimates, stop, fail
        self.validated = []

    def training_step(self, batch):
        if self.global_step + 1 == self.fail:
            raise KeyError
        self.seen.append((self.current_epoch, self.lr_schedulers().last_epoch, batch[0]))
        self.trainer.should_stop = self.global_step + 1 == self.stop
        return self.weight * 1

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.fixture
def fit(spy, tmp_path):
    """Leaves `run/step=N.ckpt` as `saving` asks, and after.ckpt from after the run."""

    def run(sizes, checkpoint=None, model=None, *, kind=Checkpoints, samples=SAMPLES, **options):
        path = spy.put(f"{len(samples)}.txt", "\n".join(samples).encode())
        dataset = IndexedDataset(path, index_dir=tmp_path)
        loading = {"shuffle": True, "drop_last": options.pop("drop_last", False)}
        loaders = [Loader(dataset, batch_size=size, **loading) for size in sizes]
        saving = {"save_top_k": -1, "enable_version_counter": False} | options.pop("saving", {})
        folder = tmp_path / options.pop("folder", "run")
        validation = [0] if options.pop("validates", False) else None
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=[kind(folder, filename="{step}", **saving)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )
        model = model or Model()
        trainer.fit(model, loaders, validation, ckpt_path=checkpoint and tmp_path / checkpoint)
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        return model.seen

    return run


def epochs_of(seen):
    """The sorted samples of each epoch, in which the scheduler must have the epoch's number."""
    epochs = {}
    for epoch, scheduled, batch in seen:
        assert scheduled == epoch
        epochs[epoch] = sorted(epochs.get(epoch, []) + batch)
    return epochs


EACH_STEP = {"every_n_train_steps": 1}
AT_VALIDATION = {"save_on_train_epoch_end": False}


@pytest.mark.parametrize(
    ("saving", "step"), [(EACH_STEP, 4), (EACH_STEP, 6), (AT_VALIDATION, 6), ({}, 6)]
)
@pytest.mark.parametrize("max_steps", [-1, 99])
def test_it_resumes_at_any_batch_size(fit, saving, step, max_steps):
    options = {"max_epochs": 3, "max_steps": max_steps, "validates": True, "saving": saving}
    seen, checkpoint = fit([2], **options), f"run/step={step}.ckpt"
    for size, estimates in [(2, False), (2, True), (1, True), (5, False)]:
        model = Model(estimates)
        resumed = seen[:step] + fit([size], checkpoint, model, folder="other", **options)
        assert epochs_of(resumed) == dict.fromkeys(range(3), SAMPLES)
        assert model.validated == [1, 2][step == 6 :]
        assert size != 2 or resumed == seen


@pytest.mark.parametrize("checkpoint", ["run/step=2.ckpt", "after.ckpt"])
@pytest.mark.parametrize("saving", [AT_VALIDATION, {}])
def test_an_epoch_that_drop_last_leaves_no_batch_still_ends(fit, checkpoint, saving):
    fit([2], None, Model(stop=2), validates=True, saving=EACH_STEP)
    options = {"max_epochs": 2, "validates": True, "drop_last": True, "saving": saving}
    seen = fit([3], checkpoint, model := Model(), folder="other", **options)
    assert epochs_of(seen) == {1: SAMPLES}
    assert model.validated == [0, 1]
    assert fit([3], "other/step=2.ckpt", model := Model(), folder="third", **options) == seen
    assert model.validated[-1] == 1 and model.validated.count(1) == 1


@pytest.mark.parametrize("saving", [EACH_STEP, AT_VALIDATION, {}])
def test_other_files_may_follow_a_whole_epoch(fit, saving):
    options = {"max_epochs": 2, "max_steps": 99, "validates": True, "saving": saving}
    fit([2], **options)
    seen = fit([2], "run/step=3.ckpt", samples=list("abcdefgh"), **options)
    assert epochs_of(seen) == {1: list("abcdefgh")}
    if saving is EACH_STEP:
        with pytest.raises(ValueError, match="another dataset"):
            fit([2], "run/step=2.ckpt", samples=list("abcdefgh"), **options)


@pytest.mark.parametrize("checkpoint", ["run/step={}.ckpt", "after.ckpt"])
def test_the_rest_of_an_epoch_follows_should_stop(fit, checkpoint):
    seen = fit([2], None, Model(stop=1), max_epochs=2)
    for stop in (2, 3, 5, None):
        seen += fit([2], checkpoint.format(len(seen)), Model(stop=stop), max_epochs=2)
    assert seen == fit([2], max_epochs=2, folder="other")


@pytest.mark.parametrize("checkpoint", ["run/step={}.ckpt", "after.ckpt"])
@pytest.mark.parametrize("limit", [2, 1.0])
def test_a_run_that_max_steps_ended_goes_on_where_it_stopped(fit, checkpoint, limit):
    seen = fit([2], max_steps=1, limit_train_batches=limit)
    for steps in (2, 3, 4, 8):
        seen += fit([2], checkpoint.format(len(seen)), max_steps=steps, limit_train_batches=limit)
    assert seen == fit([2], max_steps=8, limit_train_batches=limit, folder="other")


def test_a_step_that_raised_is_taken_again(fit):
    seen, saving = [], {"save_on_exception": True, "every_n_epochs": 0}
    for fail in (2, 3, 4, 5):
        checkpoint = f"run/step={len(seen)}.ckpt" if seen else None
        with pytest.raises(KeyError):
            fit([2], checkpoint, model := Model(fail=fail), max_epochs=2, saving=saving)
        seen += model.seen
    seen += fit([2], "run/step=4.ckpt", max_epochs=2, saving=saving)
    assert seen == fit([2], max_epochs=2, folder="other")


@pytest.mark.parametrize("kind", [Checkpoints, ModelCheckpoint])
@pytest.mark.parametrize(("saving", "step"), [({}, 6), (EACH_STEP, 4)])
def test_a_cycled_loader_resumes_though_its_epoch_is_ahead_of_lightnings(fit, kind, saving, step):
    seen = fit([1, 3], max_epochs=2, kind=kind, saving=saving)
    assert fit([1, 3], f"run/step={step}.ckpt", max_epochs=2, kind=kind) == seen[step:]


def test_without_the_callback_it_resumes_where_lightnings_count_fits(fit):
    options = {"max_epochs": 2, "kind": ModelCheckpoint}
    seen = fit([2], saving=EACH_STEP, **options)
    for step in (1, 2, 3, 4):
        assert fit([2], f"run/step={step}.ckpt", folder="other", **options) == seen[step:]
    fit([2], **options)
    assert epochs_of(fit([1], "run/step=3.ckpt", Model(estimates=True), **options)) == {1: SAMPLES}


@pytest.mark.parametrize(
    ("first", "step", "size", "second"),
    [
        ({"saving": EACH_STEP}, 2, 1, {}),
        ({"saving": EACH_STEP}, 3, 1, {}),
        ({"saving": EACH_STEP}, 2, 2, {"model": Model(estimates=True)}),
        ({"model": Model(stop=2)}, 2, 2, {}),
        ({"max_steps": 2}, 2, 2, {"max_steps": 9}),
        ({"max_steps": 3}, 3, 2, {"max_steps": 9}),
    ],
)
def test_without_the_callback_it_refuses_to_lose_samples(fit, first, step, size, second):
    options = {"max_epochs": 2, "kind": ModelCheckpoint}
    fit([2], **first, **options)
    with pytest.raises(RuntimeError, match=REFUSED):
        fit([size], f"run/step={step}.ckpt", **second, **options)
