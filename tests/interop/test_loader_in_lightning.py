import lightning
import pytest
import torch

from tffs.datasets import IndexedDataset, Loader


@pytest.mark.filterwarnings("ignore")
def test_a_cycled_loader_resumes_though_its_epoch_is_ahead_of_lightnings(spy, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen.append(batch)
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(epochs, checkpoint=None):
        loaders = [Loader(dataset, batch_size=size, shuffle=True) for size in (1, 3)]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(model := Model(), loaders, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    dataset = IndexedDataset(spy.put("a.txt", b"0\n1\n2\n3\n4\n5\n"), index_dir=tmp_path)
    assert fit(1) + fit(2, tmp_path / "last.ckpt") == fit(2)
