"""Feeds arbitrary bytes to each checkpoint reader, for the property tests and the fuzzer.

Where a checksum would stop every mutation at the door, the bytes are wrapped in a sound one.
"""

import contextlib
import io
import logging
import pickle
import zipfile

import safetensors.numpy

import tffs
from tests.support.checkpoint_builders import block, table_around, tensor
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, members_of, zip_of
from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.tensorflow import sorted_table
from tffs.checkpoints.formats.torch.torch_save import StorageView, TorchUnpickler
from tffs.formats.errors import Damaged

FOLDER = "memory://fuzzed"
SLOW_BYTES = 4 << 20


def read(name):
    return (FIXTURES / name).read_bytes()


def exercise(data, name="m", beside=None):
    """Read `data` in every way. Any error but our own two comes out."""
    path = f"{FOLDER}/{name}"
    logging.disable(logging.WARNING)
    try:
        for other, content in {**(beside or {}), name: data}.items():
            tffs.write_bytes(f"{FOLDER}/{other}", content)
        with contextlib.suppress(tffs.CorruptFileError, tffs.UnsupportedError):
            with tffs.open_tensors(path) as lazy:
                infos = {key: lazy.info(key) for key in lazy}
                if sum(info.nbytes for info in infos.values()) > SLOW_BYTES:
                    return  # Allowed, but slow.
                for key, info in list(infos.items())[-3:]:
                    if info.shape and not info.problem:
                        lazy.slice(key)[..., ::-2]
            for key, array in tffs.load_tensors(path).items():
                assert array.shape == infos[key].shape
            tffs.load_checkpoint(path, framework="numpy")
    finally:
        logging.disable(logging.NOTSET)


def pickle_of(name):
    return next(data for key, data in members_of(FIXTURES / name).items() if "data.pkl" in key)


KEYS = set(map(str, range(20)))
SHARD = {"m.data-00000-of-00001": read("tf/plain.data-00000-of-00001")}
DISTCP = {path.name: path.read_bytes() for path in (FIXTURES / "dcp").glob("*.distcp")}
STATE = next((FIXTURES / "tffs-v1").glob("*.safetensors"))
STATE_TENSORS = dict.fromkeys(["rng", "fortran", "model.weight", "model.half", "blob"], MATRIX)
with safetensors.safe_open(STATE, "np") as _file:
    TREE = _file.metadata()["tffs.state"].encode()


def exercise_tree(data):
    exercise(safetensors.numpy.save(STATE_TENSORS, {"tffs.state": data.decode("latin-1")}))


RANKS = FIXTURES / "tffs-ranks-v1"
RANK_FILES = {str(path.relative_to(RANKS)): path.read_bytes() for path in RANKS.glob("*/*")}
RANK_INDEX = next(RANKS.glob("*.ranks.json")).read_bytes()


def exercise_rank_index(data):
    start = b'{"tffs.checksum":"0000000000000000"'
    exercise(checksums.seal(start + data[len(start) :]), "m", RANK_FILES)


DELTAS = {file.name: file.read_bytes() for file in sorted(FIXTURES.glob("tffs-deltas-v1/*.*.*.*"))}
_, DELTA = DELTAS.popitem()


def exercise_delta(data):
    """Takes a delta from its header on, and gives that the right length and checksum."""
    start, (text, end, stored) = b'{"tffs.checksum":"0000000000000000"', data.partition(b'"}}')
    header = checksums.seal(start + text[len(start) :] + end)
    exercise(DELTA[:8] + len(header).to_bytes(8, "little") + header + stored, "m", DELTAS)


def exercise_pickle(data):
    """Most mutations fail to parse, and building a zip around each would take most of the time."""
    unpickler = TorchUnpickler()
    try:
        unpickler.load(io.BytesIO(data))
    except Damaged:
        return
    views = [each for each in unpickler.tensors if isinstance(each, StorageView)]
    if sum(view.layout.nbytes for view in views) > SLOW_BYTES:
        return  # `exercise` sees only the tensors that have names, but loads them all.
    storages = {f"m/data/{key}": bytes(480) for key in unpickler.storage_sizes if key in KEYS}
    exercise(zip_of({"m/data.pkl": data, **storages}))


def exercise_manifest(data):
    tffs.write_bytes(f"{FOLDER}/run/step-7.tffs.json", data)
    with contextlib.suppress(tffs.CorruptFileError, tffs.UnsupportedError):
        tffs.CheckpointManager(f"{FOLDER}/run").restore()


# For each parser: what takes the bytes, and valid inputs to start from.
TARGETS = {
    "safetensors": (exercise, [read("sharded-safetensors/model-00001-of-00002.safetensors")]),
    "state": (exercise_tree, [TREE]),
    "manifest": (exercise_manifest, [read("tffs-v1/step-7.tffs.json")]),
    "rank_index": (exercise_rank_index, [RANK_INDEX]),
    "delta": (exercise_delta, [DELTA[16:]]),
    "shard_index": (exercise, [read("sharded-bin/pytorch_model.bin.index.json")]),
    "pickle": (
        exercise_pickle,
        [pickle_of(f"torch/{name}.pt") for name in ("state", "protocol5", "unusual", "module")]
        + [tensor((2, 2), (1, 2)) + b".", pickle.dumps({1: (MATRIX[0], MATRIX[0, 0], {b"a"})}, 2)],
    ),
    "torch_legacy": (exercise, [read("torch/legacy.pt")]),
    "zip": (
        exercise,
        [read("torch/unusual.pt"), read("numpy/stored.npz"), read("numpy/deflated.npz")],
    ),
    "npy": (
        lambda data: (exercise(data), exercise(zip_of({"a.npy": data}, zipfile.ZIP_DEFLATED))),
        list(members_of(FIXTURES / "numpy/stored.npz").values()),
    ),
    "dcp": (lambda data: exercise(data, ".metadata", DISTCP), [read("dcp/.metadata")]),
    "dcp_data": (
        lambda data: exercise(read("dcp/.metadata"), ".metadata", DISTCP | {"__0_0.distcp": data}),
        [DISTCP["__0_0.distcp"]],
    ),
    "tf_table": (lambda data: exercise(data, "m.index", SHARD), [read("tf/plain.index")]),
    "tf_entries": (
        lambda data: exercise(table_around(data), "m.index", SHARD),
        [block(sorted_table.items(read("tf/plain.index")))],
    ),
    "tf_state": (exercise, [read("tf-run/checkpoint")]),
}
