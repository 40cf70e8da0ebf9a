"""A training run on MinIO that is killed again and again ends where an unbroken one does."""

import multiprocessing
import random
import time

import pytest
import torch

import tffs
from tests.support.tensors import assert_same
from tffs.cli import main
from tffs.core import extras

STEPS = 24


def train(url, options, pipe):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # With Adam's moments this is 12 MB, so that a save is a multipart upload.
    model = torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.Dropout(0.1))
    optimizer = torch.optim.Adam(model.parameters())
    manager = tffs.CheckpointManager(url, keep=2, fs=tffs.FileSystem(options=options))
    try:
        done, state = manager.restore()
    except FileNotFoundError:
        done = 0
    else:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
    pipe.send(done)
    for step in range(done + 1, STEPS + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 1000)).square().mean().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        pipe.send(step)
        manager.save(step, state | {"rng": torch.get_rng_state()}, wait=step % 2 == 0)
    manager.wait()


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(bucket, make_fs):
    # A fork server imports torch once, and is clear of the threads that other tests have started.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "boto3", __name__])
    rng, resumed_from, cut_saves = random.Random(0), [], 0

    def start(name):
        ours, theirs = context.Pipe()
        process = context.Process(
            target=train, args=(f"{bucket.url}/{name}", bucket.options(), theirs)
        )
        process.start()
        theirs.close()
        return process, ours

    fs = make_fs(options=bucket.options())
    broken, whole = (tffs.CheckpointManager(f"{bucket.url}/{name}", fs=fs) for name in "ab")
    while len(resumed_from) < 10 and max(broken.steps(), default=0) < STEPS - 3:
        process, pipe = start("a")
        resumed_from.append(pipe.recv())
        saving = [pipe.recv() for _ in range(rng.randint(1, 3))][-1]
        time.sleep(rng.uniform(0, 0.08))
        process.kill()
        process.join()
        cut_saves += saving not in broken.steps()
    for process, _pipe in [start(name) for name in "ab"]:
        process.join()
        assert process.exitcode == 0
    assert resumed_from == sorted(resumed_from) and resumed_from[-1] > 0 and cut_saves
    assert_same(broken.restore(), whole.restore())
    assert broken.steps() == [STEPS - 1, STEPS]
    assert len(fs.listdir(f"{bucket.url}/a")) == 4


def test_gc_aborts_the_idle_uploads_of_its_run_alone(bucket, monkeypatch, capsys):
    for name, value in bucket.server.environment.items():
        monkeypatch.setenv(name, value)
    data = "step-1.0123456789abcdef.tffs"
    ours = [f"run/{data}.safetensors", f"run/{data}.ranks/rank-00001.safetensors"]
    others = [f"run2/{data}.safetensors", "run/model.bin"]
    for key in ours + others:
        place = {"Bucket": bucket.name, "Key": key}
        upload = bucket.client.create_multipart_upload(**place)["UploadId"]
        bucket.client.upload_part(**place, UploadId=upload, PartNumber=1, Body=b"x")
    for options in [], ["--older-than", "0", "--dry-run"], ["--older-than", "0"]:
        assert len(bucket.open_uploads()) == 4
        assert main(["gc", f"{bucket.url}/run", *options]) == 0
        assert "Left 1 unfinished upload of other files" in capsys.readouterr().out
    assert {upload["Key"] for upload in bucket.open_uploads()} == set(others)


@pytest.mark.parametrize("moment", ["ListMultipartUploads", "ListParts", "AbortMultipartUpload"])
def test_gc_goes_on_when_an_upload_ends_under_it(bucket, monkeypatch, capsys, moment):
    for name, value in bucket.server.environment.items():
        monkeypatch.setenv(name, value)
    place = {"Bucket": bucket.name, "Key": "run/step-1.0123456789abcdef.tffs.safetensors"}
    upload = place | {"UploadId": bucket.client.create_multipart_upload(**place)["UploadId"]}
    tag = bucket.client.upload_part(**upload, PartNumber=1, Body=b"x")["ETag"]
    call = extras.call

    def end_first(kind, location, operation, **parameters):
        if operation == moment:
            parts = {"Parts": [{"PartNumber": 1, "ETag": tag}]}
            bucket.client.complete_multipart_upload(**upload, MultipartUpload=parts)
        return call(kind, location, operation, **parameters)

    monkeypatch.setattr(extras, "call", end_first)
    is_running = moment != "AbortMultipartUpload"
    assert main(["gc", f"{bucket.url}/run", "--older-than", str(int(is_running))]) == 0
    assert ("Left 1 file" in capsys.readouterr().out) == is_running
    assert not bucket.open_uploads()
