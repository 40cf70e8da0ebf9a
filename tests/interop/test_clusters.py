"""A Dask cluster and a torchrun job, on MinIO."""

import os
import subprocess
import sys
from pathlib import Path

from distributed import Client, LocalCluster

import tffs
from tests.support.buckets import free_port
from tests.support.shards import put_lines
from tffs.datasets import LineDataset

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_distributed.py"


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


def test_a_resumed_torchrun_job_ends_with_the_weights_of_an_unbroken_one(bucket, tmp_path):
    def torchrun(*arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", EXAMPLE, *arguments]
        variables = {
            "TFFS_DISK_CACHE_DIR": str(tmp_path),
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
        environment = os.environ | bucket.server.environment | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    unbroken = torchrun(f"{bucket.url}/unbroken")
    assert unbroken[-1].startswith("Finished at step 48")
    assert torchrun(f"{bucket.url}/broken", "--stop-at=25")[-1] == "Stopped at step 25"
    assert torchrun(f"{bucket.url}/broken") == ["Resumed at step 20", *unbroken[2:]]
