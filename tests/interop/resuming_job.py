"""Runs examples/train_distributed.py three times: python -m tests.interop.resuming_job URL

Given options for the example as well, it runs it with those on four ranks instead.
The ranks are forked from this process, so that torch is imported once.
"""

import multiprocessing
import os
import signal
import sys

import torch._dynamo  # Or each rank would import it for its optimizer.

from examples import train_distributed
from tests.interop.ranks_job import launch


def rank():
    multiprocessing.current_process().daemon = False  # Or it could start no workers.
    train_distributed.main()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if options := sys.argv[2:]:
        sys.argv[2:] = ["--stop-at=1"]  # Or building the index would fill the caches.
        launch(1, rank)
        sys.argv[2:] = options
        sys.exit(launch(4, rank) != [0] * 4)
    for size, options in (4, ["--die-at=7"]), (3, ["--die-at=12"]), (2, []):
        sys.argv[2:] = options
        statuses = launch(size, rank)
        assert statuses == ([1] * (size - 1) + [-signal.SIGKILL] if options else [0, 0]), statuses
