"""Trains a small transformer with FSDP2, dies in the middle of a save, and resumes on fewer ranks.

    torchrun --nproc-per-node 4 examples/train_fsdp.py s3://my-bucket/run --die-at 6
    torchrun --nproc-per-node 3 examples/train_fsdp.py s3://my-bucket/run

Each save and restore prints a digest of every weight and optimizer value. The second run ends by
exporting the model for transformers. Needs torch and transformers.
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import tffs

STEPS = 8
STEPS_PER_CHECKPOINT = 2
CONFIG = LlamaConfig(
    vocab_size=257,
    hidden_size=64,
    intermediate_size=172,
    num_hidden_layers=2,
    num_attention_heads=4,
)


def report(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def digest(model, optimizer):
    """Of the whole tensors, so that it does not depend on how they are sharded."""
    result = hashlib.sha256(repr([group["lr"] for group in optimizer.param_groups]).encode())
    for parameter in model.parameters():
        for _, tensor in [("", parameter), *sorted(optimizer.state[parameter].items())]:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            result.update(whole.detach().numpy().tobytes())
    return result.hexdigest()[:16]


def die(count):
    """As `progress`, this ends the last rank when it has begun to write."""
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def train(directory, die_at):
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    checkpoints = tffs.CheckpointManager(f"{directory}/checkpoints", keep=2, group=dist.group.WORLD)
    state = {"model": model, "optimizer": optimizer}
    done = checkpoints.restore(into=state)[0] if checkpoints.steps() else 0
    if done:
        report(f"Restored step {done} with digest {digest(model, optimizer)}")

    with checkpoints:
        for step in range(done + 1, STEPS + 1):
            torch.manual_seed(1000 * step + dist.get_rank())
            tokens = (torch.randint(257, (4, 1)) + torch.arange(16)) % 257  # Learns to count.
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
            if step % STEPS_PER_CHECKPOINT == 0:
                report(f"Saving step {step} with digest {digest(model, optimizer)}")
                checkpoints.save(step, state, wait=False, progress=step == die_at and die)

    tffs.save_tensors(f"{directory}/export", model, group=dist.group.WORLD)
    if dist.get_rank() == 0:
        tffs.write_bytes(f"{directory}/export/config.json", CONFIG.to_json_string().encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="for the checkpoints: a URL or a path")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="kill a rank as it saves this")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.directory.removesuffix("/"), arguments.die_at)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
