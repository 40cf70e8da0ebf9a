"""Loads a checkpoint from S3, then reads parts of it cold and cached.

With no argument, it starts a small S3 server on this machine and puts a checkpoint in it. Given
the URL of a checkpoint of yours, it reads that with your usual AWS settings, and writes nothing.
"""

import argparse
import contextlib
import logging
import os
import random
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

import tffs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="such as s3://bucket/model.safetensors")
    url = parser.parse_args().url
    try:
        with contextlib.nullcontext(url) if url else checkpoint_on_embedded_s3() as url:
            tour(url)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


def tour(url: str) -> None:
    tffs.configure(stat_ttl=600)  # So that a slow link does not add a stat to the cached rows.
    size = tffs.stat(url).size if tffs.isfile(url) else 0
    print(f"{url}\n\n{'':<40}{'time':>12}{'requests':>10}{'fetched':>13}")

    tffs.invalidate()
    weights: dict[str, np.ndarray] = {}
    show("Load every tensor", lambda: weights.update(tffs.load_tensors(url)))
    if not weights:
        raise ValueError(f"There are no tensors in {url!r}")
    name = sorted(weights, key=lambda name: weights[name].nbytes)[len(weights) // 2]

    tffs.invalidate()
    show("Load one tensor", lambda: tffs.load_tensors(url, keys=[name]))

    if size:  # A folder or a TensorFlow prefix has no bytes of its own.
        ranges = [(offset, 4096) for offset in random.Random(0).choices(range(size), k=20)]
        tffs.invalidate()
        show("Read 20 scattered 4 KiB ranges, cold", lambda: tffs.read_ranges(url, ranges))
        show("Read them again, cached", lambda: tffs.read_ranges(url, ranges))

    total = sum(tensor.nbytes for tensor in weights.values())
    print(f"\n{len(weights)} tensors, {total / 1e6:.1f} MB. The one tensor was {name!r}, ", end="")
    print(f"of {weights[name].nbytes / 1e6:.2f} MB.")


def show(title: str, work: Callable[[], object]) -> None:
    before, start = tffs.metrics(), time.perf_counter()
    work()
    seconds, after = time.perf_counter() - start, tffs.metrics()
    requests = after["requests"] - before["requests"]
    megabytes = (after["bytes_fetched"] - before["bytes_fetched"]) / 1e6
    print(f"{title:<40}{seconds * 1000:>9.1f} ms{requests:>10}{megabytes:>10.2f} MB")


@contextlib.contextmanager
def checkpoint_on_embedded_s3() -> Iterator[str]:
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()),
            AWS_ACCESS_KEY_ID="demo",
            AWS_SECRET_ACCESS_KEY="demo",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_CONFIG_FILE=os.devnull,
            AWS_EC2_METADATA_DISABLED="true",
        )
        boto3.client("s3").create_bucket(Bucket="models")
        url = "s3://models/demo/model.safetensors"
        generator = np.random.default_rng(0)
        layers = {f"layer{n}.weight": generator.random((512, 512), np.float32) for n in range(24)}
        tffs.save_tensors(url, layers)
        print("moto, a test server, stands in for S3. `make bench` measures real speed.\n")
        yield url
    finally:
        server.stop()


if __name__ == "__main__":
    main()
