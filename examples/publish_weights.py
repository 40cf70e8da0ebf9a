"""Trains for 100 steps while three processes follow its weights, fetching only what changed.

    python examples/publish_weights.py s3://my-bucket/published

One follower starts late, and one is killed and started again. Each ends with the trainer's weights,
bit for bit. Needs torch, and a directory that holds no run yet.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import sys

import torch

import tffs

STEPS = 100


def make_model():
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    return torch.nn.Sequential(*layers)


def digest(model):
    result = hashlib.sha256()
    for tensor in model.state_dict().values():
        result.update(tensor.view(torch.uint8).numpy())
    return result.hexdigest()[:16]


def follow(name, directory, has_weights, digests):
    model, held, updates = make_model().bfloat16(), 0, 0
    manager = tffs.CheckpointManager(directory)
    for step in manager.follow(latest=True):
        with contextlib.suppress(FileNotFoundError):  # It was pruned, so a newer one is there.
            held, _ = manager.restore(step, into=model, since=held)
            updates += 1
            has_weights.set()
        if held == STEPS:
            break
    print(f"{name} has digest {digest(model)}, after {updates} updates", flush=True)
    digests.put(digest(model))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="a URL or a path")
    directory = parser.parse_args().directory
    context = multiprocessing.get_context("spawn")
    digests = context.SimpleQueue()

    def start(name):
        has_weights = context.Event()
        arguments = name, directory, has_weights, digests
        (process := context.Process(target=follow, args=arguments, daemon=True)).start()
        while not has_weights.wait(1) and process.is_alive():
            pass
        return process

    model, published = make_model(), make_model().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with tffs.CheckpointManager(directory, keep=2, deltas=20) as manager:
        for step in range(1, STEPS + 1):
            inputs = torch.randn(16, 512)
            (model(inputs) - inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            published.load_state_dict(model.state_dict())
            manager.save(step, published, wait=False)
            if step == 1:
                followers = [start("The first follower"), start("The doomed follower")]
            elif step == 30:
                followers.pop().kill()
            elif step == 50:
                followers += [start("The late follower"), start("The restarted follower")]
    size = tffs.stat(manager.path(STEPS)).size / sum(each.nbytes for each in published.parameters())
    print(f"The trainer has digest {digest(published)}. Its last step took {size:.1%}", flush=True)
    for follower in followers:
        follower.join()
    if any(each.exitcode or digests.get() != digest(published) for each in followers):
        sys.exit("A follower does not have the trainer's weights")


if __name__ == "__main__":
    main()
