"""`Checkpoints` keeps a Lightning run on MinIO."""

from unittest import mock

import lightning
import pytest
import torch
from fsspec.registry import _registry
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

import tffs
from tests.support.examples import ROOT
from tests.support.jobs import run_on_own_minio
from tffs.integrations.lightning import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.timeout(600)
def test_ranks_on_their_own_machines_resume_after_any_failure(tmp_path):
    run_on_own_minio("lightning_job", tmp_path, GLOO_SOCKET_IFNAME="lo")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.log("score", [3.0, 1.0, 2.0, 4.0][self.current_epoch])
        return self.weight * -1

    def test_step(self, batch):
        self.log("weight", self.weight, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(epochs, *callbacks, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), **quiet, **options
    )
    trainer.fit(Model(), [0], ckpt_path=checkpoint)
    return trainer


@pytest.fixture
def url(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        mock.patch.dict(_registry),
        tffs.configure(options=bucket.options(), disk_cache_dir=tmp_path / "cache"),
    ):
        yield f"{bucket.url}/run"


def stored(folder):
    return [name.removeprefix(f"{folder}/") for name in tffs.glob(f"{folder}/**/*.ckpt")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"monitor": "score", "save_top_k": 2, "save_last": True},
        {"monitor": "score", "mode": "max", "filename": "in/best"},
        {"save_top_k": -1, "filename": "same", "every_n_train_steps": 2},
        {"save_top_k": 0, "save_last": True},
    ],
)
def test_it_keeps_what_model_checkpoint_keeps(url, tmp_path, options):
    fit(4, local := ModelCheckpoint(tmp_path / "local", **options))
    run = Checkpoints(f"{url}/", **options)
    assert run.latest() is None
    fit(4, run)
    assert stored(url) == stored(local.dirpath)
    assert run.best_model_path == local.best_model_path.replace(local.dirpath, url)
    assert torch.load(run.latest())["global_step"] == (3 if options.get("save_top_k") == 2 else 4)


def test_the_best_model_loads_by_name_after_a_background_save(url):
    trainer = fit(4, Checkpoints(url, monitor="score"), plugins=[AsyncCheckpointIO()])
    assert trainer.test(dataloaders=[0], ckpt_path="best", verbose=False) == [{"weight": 2}]


def test_it_takes_over_model_checkpoints_run(url):
    tffs.register_fsspec("s3")
    fit(2, ModelCheckpoint(url, monitor="score", save_last=True))
    run = Checkpoints(url, monitor="score", save_last=True)
    fit(4, run, checkpoint=run.latest())
    assert stored(url) == ["epoch=1-step=2.ckpt", "last.ckpt"]


def test_a_run_that_starts_from_another_leaves_it_whole(url):
    fit(1, first := Checkpoints(url))
    fit(2, Checkpoints(f"{url}-2"), checkpoint=first.latest())
    assert (stored(url), stored(f"{url}-2")) == (["epoch=0-step=1.ckpt"], ["epoch=1-step=2.ckpt"])


def test_weights_alone_are_not_the_latest(url):
    run = Checkpoints(url, every_n_train_steps=2)
    fit(3, run, Checkpoints(url, filename="weights", save_weights_only=True))
    assert torch.load(run.latest())["global_step"] == 2


@pytest.mark.parametrize("checkpoint", [None, "last"])
def test_a_run_is_not_started_afresh_by_mistake(url, checkpoint):
    fit(1, Checkpoints(url))
    with pytest.raises(FileExistsError, match=r"ckpt_path=run.latest\(\)"):
        fit(2, Checkpoints(url), checkpoint=checkpoint)


def test_the_last_model_loads_by_name(url):
    for epochs in (1, 2):
        trainer = fit(epochs, Checkpoints(url, save_last=True), checkpoint="last")
    assert trainer.test(Model(), [0], ckpt_path="last", verbose=False) == [{"weight": 2}]


def test_version_1_of_the_record_is_read_and_a_later_one_refused(url):
    tffs.copy(ROOT / "tests/fixtures/lightning-run-v1.json", f"{url}/latest.json")
    for step in (1, 2, 3):
        tffs.write_bytes(f"{url}/step={step}.ckpt", b"")
    run = Checkpoints(url)
    assert run.latest().endswith("/step=1.ckpt")
    fit(0, run)
    assert stored(url) == ["step=1.ckpt", "step=3.ckpt"]
    tffs.write_bytes(f"{url}/latest.json", b'{"version": 2}')
    with pytest.raises(tffs.UnsupportedError, match="Upgrade"):
        run.latest()
