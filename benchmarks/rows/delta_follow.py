"""From the start of a save until another process has the new weights, and the bytes that move."""

import multiprocessing
import time
from functools import partial
from multiprocessing.connection import Connection

from benchmarks import clients
from benchmarks.row import Row, Work
from benchmarks.rows import _training
from benchmarks.rows._training import MODEL_BYTES, RUN, STEPS
from benchmarks.targets import AtMost, Within
from benchmarks.venue import Venue

RATES = {"slow": 1e-6, "fast": 2e-5}


def prepare(venue: Venue) -> None:
    for name, rate in RATES.items():
        _training.train(venue, name, rate, "bfloat16")


def follow(name: str, deltas: int, venue: Venue, pipe: Connection) -> None:
    import tffs

    manager = tffs.CheckpointManager(venue.url(RUN), fs=clients.tffs_filesystem(venue))
    live, held = None, None
    for step in manager.follow(latest=True):
        held, live = manager.restore(step, into=live, since=held if deltas else None)
        done = time.monotonic()
        last = step == STEPS - 1 and tffs.load_tensors(venue.scratch / f"{name}-{step}")
        pipe.send(done if not last or _training.is_same(last, live) else None)
        if last:
            return


def contender(name: str, deltas: int, venue: Venue) -> Work:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=follow, args=(name, deltas, venue, theirs)).start()
    return _training.saving(name, deltas, venue, lambda step: ours.recv())


def moves_at_most(share: float, subject: str) -> list[AtMost]:
    limit, text = share * MODEL_BYTES, f"{share:.1%} of the model for a step"
    return [
        AtMost("bytes_up", limit, f"sends at most {text}", subject),
        AtMost("bytes_down", limit, f"fetches at most {text}", subject),
    ]


row = Row(
    title="A step of distilgpt2 in bfloat16, from its save to an updated follower",
    prepare=prepare,
    check=_training.check,
    targets=[
        *moves_at_most(0.005, "tffs-1e-6"),
        *moves_at_most(0.025, "tffs-2e-5"),
        Within(0.5, ["tffs-whole"], "tffs-1e-6"),
        Within(0.5, ["tffs-whole"], "tffs-2e-5"),
    ],
    repeats=3,
    contenders={
        "tffs-1e-6": partial(contender, "slow", STEPS),
        "tffs-2e-5": partial(contender, "fast", STEPS),
        "tffs-whole": partial(contender, "slow", 0),
    },
)
