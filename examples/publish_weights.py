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


def follow(name, directory, has_weights, results):
    model, held, updates = make_model().bfloat16(), 0, 0
    manager = tffs.CheckpointManager(directory)
    for step in manager.follow(latest=True):
        with contextlib.suppress(FileNotFoundError):  # It was pruned, so a newer one is there.
            held, _ = manager.restore(step, into=model, since=held)
            updates += 1
            has_weights.set()
        if held == STEPS:
            break
    results.put((name, digest(model), updates))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="a URL or a path")
    directory = parser.parse_args().directory
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()

    def start(name):
        has_weights = context.Event()
        arguments = name, directory, has_weights, results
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
    print(f"The trainer has digest {digest(published)}. Its last step took {size:.1%}")
    for follower in followers:
        follower.join()
        if follower.exitcode:
            sys.exit("A follower failed")
        name, found, updates = results.get()
        print(f"{name} has digest {found}, after {updates} updates")
        if found != digest(published):
            sys.exit("Those are not the trainer's weights")


if __name__ == "__main__":
    main()
