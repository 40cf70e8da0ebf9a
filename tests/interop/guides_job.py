"""Runs the code of docs/guides.md, each block on a machine of its own, and checks what it did.

A machine is a forked child with empty folders, so the heavy libraries are imported only once.
`python -m tests.interop.guides_job FOLDER` needs an empty `my-bucket`.
"""

import csv
import importlib.util
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import chain, product
from pathlib import Path

import lightning
import torch
import transformers
import xxhash

import tffs
from tests.support.buckets import free_port
from tests.support.examples import guides
from tests.support.waiting import Child

BUCKET = "s3://my-bucket"
TRAINER = "Fine-tune with Trainer"
LIGHTNING = "Train with Lightning"
PRETRAINING = "Pre-train with FSDP2"
SERVING = "Serve one model from several processes"


def on_new_machine(work, *arguments):
    def run():
        os.chdir(machine)
        os.environ["XDG_CACHE_HOME"] = tempfile.tempdir = machine
        tffs.configure()
        return work(*arguments)

    machine = tempfile.mkdtemp()  # Short, since torch makes a socket in it.
    try:
        return Child(run, seconds=500).result()
    finally:
        shutil.rmtree(machine)


def run_block(guide, number):
    """Returns the block's variables."""
    Path("block.py").write_text(guides()[guide][number])
    return runpy.run_path("block.py", run_name="__main__")


def run_only(guide, number):
    run_block(guide, number)


class Preempted(BaseException):
    pass


def digest(tensors):
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.detach().numpy().reshape(-1))
    return state.hexdigest()


def fine_tune(last_step):
    """The steps taken, the weights and optimizer's state before the third, and the end result."""
    steps, before_third = [], []
    training_step = transformers.Trainer.training_step

    def watched(trainer, model, *arguments):
        if trainer.state.global_step == 2:
            moments = [each["exp_avg"] for each in trainer.optimizer.state.values()]
            before_third.extend([digest(model.parameters()), digest(moments), len(moments)])
        if trainer.state.global_step == last_step:
            trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
            raise Preempted  # That call has waited for the upload.
        steps.append(trainer.state.global_step + 1)
        return training_step(trainer, model, *arguments)

    transformers.Trainer.training_step = watched
    try:
        return steps, before_third, digest(run_block(TRAINER, 1)["model"].parameters())
    except Preempted:
        return steps, before_third, None


def load_pretrained(name):
    folder = tffs.cached_path(f"{BUCKET}/models/{name}")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("A bucket is as good as a disk.", return_tensors="pt").input_ids
    return digest(model.parameters()), model(tokens, labels=tokens).loss.item()


def trainer():
    on_new_machine(run_only, TRAINER, 0)
    first_steps, saved, _ = on_new_machine(fine_tune, 2)
    later_steps, resumed, trained = on_new_machine(fine_tune, None)
    assert (first_steps, later_steps) == ([1, 2], [3, 4])
    assert saved == resumed and saved[2] > 0
    _, loss_before = on_new_machine(load_pretrained, "distilgpt2")
    loaded, loss_after = on_new_machine(load_pretrained, "tuned")
    assert loaded == trained != saved[0] and loss_after < loss_before


def fit(last_epoch):
    def stop(module):
        if module.current_epoch == last_epoch:
            raise Preempted

    lightning.LightningModule.on_train_epoch_start = stop
    try:
        return run_block(LIGHTNING, 0)["trainer"].model.layer.weight.tolist()
    except Preempted:
        return None
    finally:
        assert not [*Path().glob("s3:"), *Path().rglob("*.csv")]


def read_results():
    found = run_block(LIGHTNING, 1)
    steps = []
    for path in tffs.glob(f"{found['RUN']}/logs/version_*/metrics.csv"):
        with tffs.open(path) as file:
            steps.append([int(row["step"]) for row in csv.DictReader(file)])
    checkpoints = tffs.listdir(f"{found['RUN']}/checkpoints")
    return steps, checkpoints, found["weights"]["state_dict.layer.weight"].tolist()


def with_lightning():
    assert importlib.util.find_spec("s3fs") is None
    assert on_new_machine(fit, 2) is None
    trained = on_new_machine(fit, None)
    steps, checkpoints, saved = on_new_machine(read_results)
    assert steps == [list(range(8)), list(range(8, 12))], steps
    assert checkpoints == ["epoch=2-step=12.ckpt", "last.ckpt", "latest.json"], checkpoints
    assert saved == trained


def train_rank(arguments, signal_at):
    """The loss and samples of each step, and of each validation batch."""
    steps, validation = [], []
    forward = transformers.LlamaForCausalLM.forward

    def watched(model, tokens, **options):
        output = forward(model, tokens, **options)
        samples = list(map(bytes, tokens.tolist()))
        (steps if torch.is_grad_enabled() else validation).append((output.loss.item(), samples))
        if len(steps) == signal_at:
            assert len(multiprocessing.active_children()) == 2
            os.killpg(0, signal.SIGTERM)
        return output

    transformers.LlamaForCausalLM.forward = watched
    torch.set_num_threads(1)
    sys.argv = ["train.py", *arguments.split()]
    run_block(PRETRAINING, 1)
    return steps, validation


def pretrain(world_size, arguments, signal_at=None):
    """As torchrun does. Returns every rank's (loss, samples) by step, and by validation batch."""
    os.setpgid(0, 0)  # The signal must reach only this job.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))

    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        os.chdir(tempfile.mkdtemp())
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return train_rank(arguments, None if rank else signal_at)

    ranks = [Child(partial(run, rank), seconds=400) for rank in range(world_size)]
    results = zip(*(rank.result() for rank in ranks), strict=True)
    return [list(zip(*part, strict=True)) for part in results]


def origins(*runs):
    """For each cropped sample, the windows that have it. Real text repeats itself in places."""
    windows = {}
    for name in "prose", "code":
        text = tffs.read_bytes(f"{BUCKET}/tokens/{name}.bin")
        for start, shift in product(range(0, len(text), 72), range(8)):
            windows.setdefault(text[start + shift : start + shift + 64], set()).add((name, start))
    samples = (sample for step in chain(*runs) for _, batch in step for sample in batch)
    return [frozenset(windows[sample]) for sample in samples]


def pretraining():
    on_new_machine(run_only, PRETRAINING, 0)
    options = "--steps 16 --weights 3 1"
    unbroken, validation = on_new_machine(pretrain, 2, f"unbroken {options}")
    stopped, _ = on_new_machine(pretrain, 2, f"llama {options}", 5)
    resumed, same_validation = on_new_machine(pretrain, 2, f"llama {options}")
    assert (len(stopped), len(unbroken)) == (5, 16)
    assert stopped + resumed == unbroken and same_validation == validation != []

    changed, last_validation = on_new_machine(pretrain, 3, "llama --steps 24 --weights 1 1")
    assert len(changed) == 8 and last_validation[0][0][0] < validation[0][0][0] < unbroken[0][0][0]
    used = on_new_machine(origins, unbroken, changed, validation)
    assert all(count <= len(windows) for windows, count in Counter(used).items())
    is_code = [min(windows)[0] == "code" for windows in used]
    assert abs(sum(is_code[:256]) - 64) <= 2 and abs(sum(is_code[256:448]) - 96) <= 3


def publish():
    requests = torch.arange(8.0)[:, None].expand(8, 256)
    return run_block(SERVING, 0)["model"](requests).tolist()


def serve():
    found = run_block(SERVING, 1)
    weight = found["load_model"]()[0].weight
    assert tffs.metrics()["bytes_fetched"] == 0  # The workers have fetched it.
    [file] = [
        row[-1]
        for row in map(str.split, Path("/proc/self/maps").read_text().splitlines())
        if weight.data_ptr() in range(*(int(edge, 16) for edge in row[0].split("-")))
    ]
    assert file.startswith(os.getcwd()) and file.endswith("model.safetensors")
    return found["answers"]


def serving():
    torch.testing.assert_close(on_new_machine(publish), on_new_machine(serve), atol=1e-4, rtol=0)


if __name__ == "__main__":
    # transformers imports on first use.
    _ = transformers.Trainer, transformers.GPT2LMHeadModel, transformers.AutoTokenizer
    _ = transformers.LlamaForCausalLM
    for guide in serving, pretraining, with_lightning, trainer:
        guide()
        print("Passed:", guide.__name__, flush=True)
