"""What real libraries leave in the store when they fail, or never close a file."""

import fsspec
import pandas
import pytest

import tffs
from tests.support import faults
from tests.support.hostile import HostileProxy
from tffs.integrations.fsspec import TffsFileSystem
from tffs.integrations.fsspec.s3_filesystem import TffsS3FileSystem


@pytest.mark.filterwarnings("ignore")
def test_lightning_raises_and_keeps_its_checkpoint_when_writes_are_denied(bucket):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            if self.current_epoch == 1:
                proxy.script(faults.refuse(403, "AccessDenied"), on="PutObject", times=None)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(f"tffs://s3/{bucket.name}", "{epoch}")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with (
        HostileProxy(bucket.server) as proxy,
        tffs.configure(options=bucket.options(endpoint_url=proxy.endpoint)),
        pytest.raises(OSError, match="AccessDenied"),
    ):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader([0]))
    assert bucket.keys() == ["epoch=0.ckpt"]


class Unprintable:
    def __str__(self):
        raise KeyError


@pytest.mark.parametrize("name", ["f.csv", "f.csv.gz", "f.csv.zip", "f.pickle", "f.parquet"])
def test_pandas_leaves_the_old_file_when_it_fails(spy, name):
    spy.put(name, b"old")
    frame = pandas.DataFrame({"a": [*range(200_000), Unprintable(), (n for n in "")]})
    url = f"tffs://spy/{spy.name}/{name}"
    with pytest.raises((KeyError, TypeError, ValueError)):
        getattr(frame, f"to_{name.split('.')[1]}")(url)
    assert fsspec.filesystem("tffs").cat(url) == b"old"


def test_a_parquet_writer_lands_unless_an_exception_ends_it(spy):
    import pyarrow.parquet

    fs, path = fsspec.url_to_fs(spy.put("f", b"old").replace("spy://", "tffs://spy/"))
    table = pyarrow.table({"a": [1]})

    def write(*, fail):
        writer = pyarrow.parquet.ParquetWriter(path, table.schema, fs)
        writer.write(table)
        if fail:
            raise KeyError

    with pytest.raises(KeyError), pyarrow.parquet.ParquetWriter(path, table.schema, fs) as writer:
        writer.write(table)
        raise KeyError
    try:
        write(fail=True)
    except KeyError:
        assert fs.cat(path) == b"old"
    assert fs.cat(path) == b"old"
    write(fail=False)
    assert pyarrow.parquet.read_table(path, filesystem=fs) == table


@pytest.mark.parametrize("protocol", ["tffs", "s3"])
def test_duckdb_exports_and_partitions_into_new_folders(bucket, protocol):
    import duckdb

    kind = {"tffs": TffsFileSystem, "s3": TffsS3FileSystem}[protocol]
    top = {"tffs": f"tffs://s3/{bucket.name}", "s3": bucket.url}[protocol]
    with duckdb.connect(config={"autoload_known_extensions": False}) as database:
        database.register_filesystem(kind(options=bucket.options()))
        database.execute("CREATE TABLE t AS SELECT range AS a, range % 2 AS g FROM range(10)")
        database.execute(f"COPY t TO '{top}/new/parts' (FORMAT parquet, PARTITION_BY g)")
        database.execute(f"EXPORT DATABASE '{top}/all'; DROP TABLE t")
        database.execute(f"IMPORT DATABASE '{top}/all'")
        for table in ("t", f"'{top}/new/parts/*/*.parquet'"):
            assert database.execute(f"SELECT sum(a) FROM {table}").fetchall() == [(45,)]
