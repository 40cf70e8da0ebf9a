import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tffs.datasets import IndexedDataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, self.lr_schedulers().last_epoch, batch))
        return self.weight * 1

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.fixture
def fit(spy, tmp_path):
    """Leaves during.ckpt from the last epoch's end, and after.ckpt from after the run."""
    dataset = IndexedDataset(spy.put("a.txt", b"0\n1\n2\n3\n4\n5\n"), index_dir=tmp_path)

    def run(batch_sizes, checkpoint=None, **limits):
        loaders = [Loader(dataset, batch_size=size, shuffle=True) for size in batch_sizes]
        saver = ModelCheckpoint(tmp_path, "during", enable_version_counter=False)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **limits)
        trainer.fit(model := Model(), loaders, ckpt_path=checkpoint and tmp_path / checkpoint)
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        return model.seen

    return run


def test_a_cycled_loader_resumes_though_its_epoch_is_ahead_of_lightnings(fit):
    resumed = fit([1, 3], max_epochs=1) + fit([1, 3], "after.ckpt", max_epochs=2)
    assert resumed == fit([1, 3], max_epochs=2)


@pytest.mark.parametrize("checkpoint", ["during.ckpt", "after.ckpt"])
@pytest.mark.parametrize("limit", [2, 1.0])
def test_a_run_that_max_steps_ended_goes_on_where_it_stopped(fit, checkpoint, limit):
    seen = fit([2], max_steps=1, limit_train_batches=limit)
    for steps in (2, 3, 4, 8):
        seen += fit([2], checkpoint, max_steps=steps, limit_train_batches=limit)
    assert seen == fit([2], max_steps=8, limit_train_batches=limit)
