"""States that change a little at each step, and what a run of them leaves in its directory."""

import copy
import json

import ml_dtypes
import numpy

import tffs
from tffs.checkpoints.formats.native import step_manifest


def weights(seed=0, rows=1100):
    """`big` has more than two blocks."""
    random = numpy.random.default_rng(seed)
    return {
        "big": random.standard_normal((rows, 1000), "float32").astype(ml_dtypes.bfloat16),
        "frozen": random.standard_normal((rows // 10, 100)),
        "dense": random.standard_normal(50).astype("float32"),
        "count": numpy.array(seed),
        "empty": numpy.zeros((0, 3)),
    }


def train(state, step):
    """Changes the last bit of one in 500 of `big`, in place. Returns a copy of the state."""
    bits = state["big"].view("u2").reshape(-1)
    bits[numpy.random.default_rng(step).integers(len(bits), size=len(bits) // 500 + 1)] ^= 1
    state["dense"] += 1
    state["count"] += 1
    return copy.deepcopy(state)


def save_steps(manager, state, steps, **options):
    """What each step holds."""
    saved = {}
    for step in steps:
        saved[step] = train(state, step)
        manager.save(step, state, **options)
    manager.wait()
    return saved


def is_delta(manager, step):
    return step_manifest.names_delta(manager.path(step))


def unneeded(directory):
    """The data files and folders that no listed step has a use for."""
    names = {name.removesuffix("/") for name in tffs.listdir(directory)}
    for name in list(filter(step_manifest.NAME.fullmatch, names)):
        manifest = json.loads(tffs.read_bytes(f"{directory}/{name}"))
        used = [name, manifest["file"], *manifest.get("needs", ())]
        names -= {*used, *(each.removesuffix(".json") for each in used)}
    return names - {step_manifest.HINT_NAME}
