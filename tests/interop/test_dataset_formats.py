"""Dataset files to and from TensorFlow, WebDataset and the system's tar."""

import subprocess
import sys

import numpy as np
import pytest
import webdataset

import tffs
from tffs.datasets import TarDataset, TarWriter, TFRecordWriter

READ_WITH_TENSORFLOW = """
import sys
import tensorflow as tf
schema = {name: tf.io.RaggedFeature(kind) for name, kind in
          [("i", tf.int64), ("f", tf.float32), ("s", tf.string), ("none", tf.int64)]}
for compression in ("", "GZIP", "ZLIB"):
    for record in tf.data.TFRecordDataset(f"{sys.argv[1]}/records{compression}", compression):
        features = tf.io.parse_single_example(record, schema)
        print([features[name].numpy().tolist() for name in schema])
"""


def test_tensorflow_reads_what_the_writer_wrote(tmp_path):
    for compression in ("", "GZIP", "ZLIB"):
        with TFRecordWriter(tmp_path / f"records{compression}", compression=compression) as writer:
            writer.write({"i": [-1, 2**40], "f": 0.5, "s": ["a", b""], "none": []})
    # In a process of its own, since other tests fork and TensorFlow's threads do not survive that.
    output = subprocess.check_output([sys.executable, "-c", READ_WITH_TENSORFLOW, tmp_path])
    assert output.decode().splitlines() == [str([[-1, 2**40], [0.5], [b"a", b""], []])] * 3


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz"])
def test_reads_what_webdataset_wrote_as_webdataset_does(tmp_path, name):
    path = str(tmp_path / name)
    with webdataset.TarWriter(path) as writer:
        for key in ["a", "v1.0/b", "é" * 120]:
            writer.write({"__key__": key, "cls": 3, "Seg.bin": key.encode()})
    theirs = [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in webdataset.WebDataset(path, shardshuffle=False)
    ]
    assert list(TarDataset(path)) == theirs and len(theirs) == 3


def test_webdataset_and_tar_read_the_shards_that_the_writer_wrote(bucket, tmp_path):
    tffs.configure(options=bucket.options())
    keys = ["a", "v1.0/b", "é" * 120]
    values = {"cls": 3, "txt": "é", "box.json": {"x": [1]}, "bin": bytes(5000)}
    with TarWriter(f"{bucket.url}/{{}}.tar", max_size="24KiB") as writer:
        for key in keys:
            writer.write({"__key__": key, "npy": np.arange(3), **values})
    assert tffs.listdir(bucket.url) == ["0.tar", "1.tar"]
    for name in "0.tar", "1.tar":
        tffs.copy(f"{bucket.url}/{name}", tmp_path / name)
        assert not subprocess.run(["tar", "-xf", name], cwd=tmp_path, capture_output=True).stderr
    assert [(tmp_path / f"{key}.cls").read_text() for key in keys] == ["3"] * 3

    samples = list(webdataset.WebDataset(f"{tmp_path}/{{0..1}}.tar", shardshuffle=False).decode())
    assert [sample["__key__"] for sample in samples] == keys
    for sample in samples:
        assert sample["npy"].tolist() == [0, 1, 2]
        assert {name: sample[name] for name in values} == values


@pytest.mark.parametrize("options", [["-c"], ["-cz"], ["-c", "--format=pax"]])
def test_reads_what_tar_wrote(tmp_path, options):
    key = "k" * 150
    for name in (f"{key}.cls", f"{key}.txt"):
        (tmp_path / name).write_text(name[-3:])
    command = ["tar", *options, "-f", "shard", f"{key}.cls", f"{key}.txt"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert list(TarDataset(tmp_path / "shard")) == [{"__key__": key, "cls": b"cls", "txt": b"txt"}]


@pytest.mark.parametrize("options", [["-c"], ["-cJ"], ["-c", "--format=pax"]])
def test_reads_the_links_that_tar_stored(tmp_path, options):
    (tmp_path / "b.cls").write_text("7")
    (tmp_path / "a.cls").symlink_to("b.cls")
    (tmp_path / "c.cls").hardlink_to(tmp_path / "b.cls")
    command = ["tar", *options, "-f", "shard", "a.cls", "b.cls", "c.cls"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert list(TarDataset(tmp_path / "shard")) == [{"__key__": key, "cls": b"7"} for key in "abc"]
