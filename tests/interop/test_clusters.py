"""A Dask cluster and a torch.distributed job, on MinIO."""

import os
import re
import subprocess
import sys
from collections import Counter

from distributed import Client, LocalCluster

import tffs
from tests.support.examples import ROOT
from tests.support.shards import put_lines
from tffs.datasets import LineDataset


def test_each_dask_worker_keeps_its_cache_between_tasks(bucket):
    lines = put_lines(bucket.put, [50] * 6)
    fs = tffs.FileSystem(options=bucket.options(), stat_ttl=float("inf"))
    paths = fs.glob(f"{bucket.url}/*")

    def read(fs, path):
        before = fs.metrics()["requests"]
        text = fs.read_bytes(path).decode()
        return os.getpid(), fs.metrics()["requests"] - before, text.split()

    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        workers = sorted(client.nthreads())
        for requests in (1, 0):
            results = client.gather(
                [
                    client.submit(read, fs, path, workers=[workers[index % 2]], pure=False)
                    for index, path in enumerate(paths)
                ]
            )
            assert [line for _, _, own in results for line in own] == lines
            assert [count for _, count, _ in results] == [requests] * 6
            assert len({process for process, _, _ in results} - {os.getpid()}) == 2

        shares = [LineDataset(paths, fs=fs, rank=rank, world_size=4) for rank in range(4)]
        read_shares = client.gather(client.map(list, shares))
        assert sorted(line for share in read_shares for line in share) == lines


def test_a_job_that_is_killed_on_four_ranks_and_then_three_uses_each_sample_once(bucket):
    command = [sys.executable, "-m", "tests.interop.resuming_job", bucket.url]
    environment = os.environ | bucket.server.environment
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=500)
    assert re.findall("Resumed.*", output) == [
        "Resumed at step 5 on 3 ranks",
        "Resumed at step 10 on 2 ranks",
    ]

    log = [line.split()[1::2] for line in bucket.get("samples.log").decode().splitlines()]
    assert sorted((epoch, key) for epoch, _, _, key in log) == [
        (epoch, f"{index:04}") for epoch in "01" for index in range(1000)
    ]
    first_epoch = Counter(ranks for epoch, _, ranks, _ in log if epoch == "0")
    assert first_epoch == {"4": 5 * 4 * 16, "3": 5 * 3 * 16, "2": 440}


def test_four_ranks_with_a_cache_folder_each_fetch_only_in_the_first_epoch(bucket, tmp_path):
    command = [sys.executable, "-m", "tests.interop.resuming_job", bucket.url, "--cache", tmp_path]
    # Or memory would serve it all, and each shard be one block that every rank has.
    settings = {"TFFS_MEMORY_CACHE_SIZE": "0", "TFFS_BLOCK_SIZE": "4KiB"}
    environment = os.environ | bucket.server.environment | settings
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=500)
    first, second = map(int, re.findall(r"took (\d+) bytes", output))
    assert first > 1_000_000 and second == 0
