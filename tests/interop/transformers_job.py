"""Trainer runs on ranks with disks of their own, which are killed or denied, and resume elsewhere.

Each rank is a forked child, so the heavy libraries are imported only once.
`python -m tests.interop.transformers_job FOLDER [MODEL]` needs an empty `my-bucket`. MODEL is a
GPT-2 on the Hub, such as distilbert/distilgpt2. Without it, a tiny one is made.
"""

import itertools
import json
import os
import random
import re
import sys
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import tffs
from tests.support import faults
from tests.support.buckets import free_port
from tests.support.hostile import HostileProxy
from tests.support.waiting import Child
from tffs.datasets import IndexedDataset, Loader
from tffs.integrations.transformers import Checkpoints, LoaderMixin, from_pretrained

BUCKET, SAMPLES = "s3://my-bucket", 19
BASE = f"{BUCKET}/base"


def start(ranks, work, *arguments, share_disk=False):
    def run(rank):
        os.chdir(shared if share_disk else tempfile.mkdtemp(dir=sys.argv[1]))
        os.environ["XDG_CACHE_HOME"] = os.getcwd()
        if ranks > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMP_NUM_THREADS="1")
        tffs.configure()
        return work(*arguments)

    port, shared = str(free_port()), tempfile.mkdtemp(dir=sys.argv[1])
    return [Child(partial(run, rank), seconds=500) for rank in range(ranks)]


def on_machines(*arguments, **options):
    return [child.result() for child in start(*arguments, **options)]


def arguments_for(name, **options):
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "report_to": [], "use_cpu": True}
    return TrainingArguments(f"output/{name}", **quiet, **options)


def loader_of(name, **options):
    return Loader(IndexedDataset(f"{BUCKET}/{name}.txt"), **options)


def kept(name):
    tffs.invalidate()
    return tffs.listdir(f"{BUCKET}/{name}")


class LoaderTrainer(LoaderMixin, Trainer):
    pass


def tokens_of(line):
    tokens = [int(line), *(random.randrange(20, 30) for _ in range(7))]
    return {"input_ids": tokens, "labels": tokens}


def adapter_of(model):
    weights = {name: each for name, each in model.named_parameters() if "lora_" in name}
    return [weights[name].tolist() for name in sorted(weights)]


def tune(name, endpoint=None):
    """The score is best at step 2 of 8. Returns the final adapter, and that of each step."""

    class KeepAdapters(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            adapters[state.global_step] = adapter_of(model)

    tffs.configure(options={"s3": {"endpoint_url": endpoint}} if endpoint else {})
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(from_pretrained(AutoModelForCausalLM, BASE), config)
    run, adapters = Checkpoints(f"{BUCKET}/{name}"), {}
    trainer = LoaderTrainer(
        model,
        arguments_for(
            name,
            max_steps=8,
            save_steps=2,
            eval_steps=2,
            eval_strategy="steps",
            load_best_model_at_end=True,
            metric_for_best_model="score",
            save_total_limit=1,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
        ),
        train_dataset=loader_of("train", batch_size=2, shuffle=True, transform=tokens_of),
        eval_dataset=loader_of("test", batch_size=1, pad=False, transform=tokens_of),
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - 2)},
        callbacks=[run, KeepAdapters],
    )
    trainer.train(resume_from_checkpoint=run.latest())
    with tffs.staged(f"{BUCKET}/{name}-adapter") as folder:
        trainer.save_model(folder)
    return adapter_of(model), adapters


def is_write(request):
    return request.method in ("PUT", "POST", "DELETE")


def killed_in_an_upload(proxy):
    def hold(exchange):
        arrived.set()
        exchange.hang()

    def load():
        classes = AutoModelForCausalLM, peft.AutoPeftModelForCausalLM
        return [adapter_of(from_pretrained(cls, f"{BUCKET}/killed-adapter")) for cls in classes]

    arrived = threading.Event()
    proxy.script(hold, on=lambda each: is_write(each) and "-6/rng_state_1" in each.target, times=9)
    ranks = start(2, tune, "killed", proxy.endpoint)
    assert arrived.wait(400), ranks[0].result()
    for rank in ranks:
        rank.kill()
    proxy.reset()
    for (resumed, later), (whole, steps) in on_machines(2, lambda: (tune("killed"), tune("whole"))):
        assert later == {step: steps[step] for step in (5, 6, 7, 8)}
        assert resumed == whole == steps[2] != steps[8]
    assert on_machines(1, load) == [[whole, whole]]
    names, files = on_machines(1, lambda: (kept("killed"), kept("killed/checkpoint-8")))[0]
    assert names == ["checkpoint-2", "checkpoint-8"]
    assert {"rng_state_0.pth", "rng_state_1.pth", "optimizer.pt"} <= set(files)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, x, labels):
        self.seen += x.int().tolist() * self.training
        x = torch.nn.functional.dropout(x, training=self.training)
        return {"loss": (self.weight * x - 1).square().mean(), "logits": x}


def sample_of(line):
    return {"x": float(line), "labels": int(line)}


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def trainer_for(name, data=None, *callbacks, **options):
    """With no `data`, it is a plain Trainer with a list of samples."""
    options = {"save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.1, **options}
    return (Trainer if data is None else LoaderTrainer)(
        Model(),
        arguments_for(name, lr_scheduler_type="constant", **options),
        train_dataset=list(map(sample_of, range(SAMPLES))) if data is None else data,
        eval_dataset=list(map(sample_of, range(4))),
        callbacks=list(callbacks),
    )


def train(name, batch_size=None, stop=None, **options):
    run = Checkpoints(f"{BUCKET}/{name}")
    data = batch_size and loader_of(
        "train", batch_size=batch_size, shuffle=True, transform=sample_of
    )
    trainer = trainer_for(next(_empty_folders), data, run, StopAt(stop), **options)
    trainer.train(resume_from_checkpoint=run.latest())
    return trainer


_empty_folders = itertools.count()
BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
# The loss falls at first, so "the best" is the first step's.
BEST |= {"greater_is_better": True, "load_best_model_at_end": True}


def denied_at_any_write(proxy):
    """In the run `cut-N`, every write after the first N is denied."""

    def is_denied(request):
        text = request.target.encode() + request.body
        if run := is_write(request) and re.search(rb"cut-(\d+)/", text):
            writes[run[0]] += 1
        return run and writes[run[0]] > int(run[1])

    def work():
        options = {"max_steps": 3, "save_total_limit": 1, **BEST}
        best = train("uncut", **options).model.weight.item()
        assert not list(Path().rglob("_tffs*"))
        for cut in itertools.count(1, 6):
            tffs.configure(options={"s3": {"endpoint_url": proxy.endpoint}})
            try:
                train(f"cut-{cut}", **options)
            except PermissionError:  # On every rank, or the next run would hang.
                tffs.configure()
            else:
                return cut
            assert train(f"cut-{cut}", **options).model.weight.item() == best
            assert {*kept(f"cut-{cut}")} - {"checkpoint-2"} == {"checkpoint-1", "checkpoint-3"}

    writes = Counter()
    proxy.script(faults.refuse(403, "AccessDenied"), on=is_denied, times=None)
    assert min(on_machines(2, work, share_disk=True)) > 20
    proxy.reset()


def resumed_at_another_size():
    def work(batch_size, stop):
        options = {"num_train_epochs": 3, "gradient_accumulation_steps": 2}
        return train("resized", batch_size, stop, **options).model.seen

    def same_size():
        options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
        whole = train("unbroken", 2, save_strategy="epoch", **options)
        assert kept("unbroken") == ["checkpoint-3", "checkpoint-6"]
        parts = [train("broken", 2, stop, **options) for stop in (1, 3, 5, None, None)]
        assert [each.state.epoch for each in parts] == pytest.approx([0.4, 1, 1.8, 2, 2])
        assert [x for each in parts for x in each.model.seen] == whole.model.seen
        assert parts[-1].model.weight == whole.model.weight
        return work(2, 4)

    jobs = [on_machines(2, same_size), on_machines(1, work, 3, 7), on_machines(3, work, 2, None)]
    seen = [list(itertools.chain(*ranks)) for ranks in jobs]
    assert all(seen) and Counter(itertools.chain(*seen)) == dict.fromkeys(range(SAMPLES), 3)


def evaluated_exactly():
    def work():
        def compute(prediction, compute_result=True):
            labels.extend(prediction.label_ids.tolist())
            assert prediction.label_ids.tolist() == prediction.predictions.tolist()
            return {"labels": sorted(labels)} if compute_result else {}

        data = IndexedDataset(f"{BUCKET}/train.txt")
        for count, size, pad, by_batch in (19, 4, False, 0), (7, 1, True, 1), (2, 4, False, 0):
            trainer, labels = trainer_for("none", [], batch_eval_metrics=bool(by_batch)), []
            trainer.compute_metrics = compute
            loader = Loader(data[:count], batch_size=size, pad=pad, transform=sample_of)
            metrics = trainer.evaluate(loader)
            assert metrics["eval_labels"] == list(range(count))
            loss = sum((x - 1) ** 2 for x in range(count)) / count
            assert metrics["eval_loss"] == pytest.approx(loss)
        with pytest.raises(ValueError, match="out of order"):
            trainer.predict(loader)
        with pytest.raises(ValueError, match="pad=False"):
            trainer_for("none", loader).train()

    on_machines(3, work)


def on_one_machine():
    def outlives_rotation():
        """The first upload is held until Trainer has deleted its folder."""

        class SaveLate(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_save = True

        class Release(TrainerCallback):
            def on_save(self, args, state, control, **_):
                if state.global_step == 2:
                    assert not Path(args.output_dir, "checkpoint-1").exists()
                    released.set()

        def hold(exchange):
            released.wait(400)
            exchange.send(exchange.forward())

        released = threading.Event()
        options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "verify": None}
        with HostileProxy(options) as own:
            own.script(
                hold, on=lambda each: is_write(each) and "point-1" in each.target, times=None
            )
            tffs.configure(options={"s3": {"endpoint_url": own.endpoint}})
            callbacks = Release, Checkpoints(f"{BUCKET}/rotated"), SaveLate
            options = {"max_steps": 2, "save_total_limit": 1, "save_strategy": "no"}
            trainer_for("rotated", None, *callbacks, **options).train()
        tffs.configure()
        assert kept("rotated") == ["checkpoint-2"]

    def goes_on_from_a_released_run():
        old = trainer_for("old", None, StopAt(2), max_steps=4, **BEST)
        old.train()
        tffs.sync("output/old", f"{BUCKET}/old")
        tffs.rmtree("output/old")
        assert train("old", stop=3, max_steps=4, **BEST).model.weight == old.model.weight
        assert train("old", max_steps=4, **BEST).model.weight == old.model.weight
        tffs.rmtree(f"{BUCKET}/old/checkpoint-1")
        with pytest.raises(FileNotFoundError, match=r"best.*checkpoint-1"):
            train("old", max_steps=4, **BEST)
        assert train("old", max_steps=5, save_total_limit=1).state.global_step == 5

    def leaves_a_finished_run_alone():
        first, again = (train("finished", max_steps=2) for _ in range(2))
        assert again.model.weight == first.model.weight and again.state.global_step == 2
        assert kept("finished") == ["checkpoint-1", "checkpoint-2"]

    def refuses():
        with pytest.raises(FileExistsError, match=r"run\.latest"):
            trainer_for("afresh", None, Checkpoints(f"{BUCKET}/finished")).train()
        with pytest.raises(ValueError, match="ignore_data_skip"):
            train("finished", 2, max_steps=3)
        assert len(train("finished", 2, max_steps=3, ignore_data_skip=True).model.seen) == 2
        train("weights", stop=1, save_only_model=True)
        with pytest.raises(ValueError, match="save_only_model"):
            train("weights", save_only_model=True)
        with pytest.raises(FileNotFoundError, match="no-bucket"):
            trainer_for("lost", None, Checkpoints("s3://no-bucket/run"), save_strategy="no").train()
        with pytest.raises(FileNotFoundError, match="checkpoint-N"):
            from_pretrained(AutoModelForCausalLM, f"{BUCKET}/finished")
        with pytest.raises(ValueError, match="of its own"):
            trainer_for("same", None, Checkpoints("output/same")).train()

    def fetches_only_what_is_needed():
        def fetched(cls, **options):
            from_pretrained(cls, BUCKET, subfolder="mixed", **options)
            found = {path.name for path in Path().rglob("mixed/*")} - known
            known.update(found)
            return sorted(found)

        model, known = from_pretrained(AutoModelForCausalLM, BASE), set()
        with tffs.staged(f"{BUCKET}/mixed") as folder:
            model.save_pretrained(folder, max_shard_size="2KB")
            transformers.GPT2Tokenizer(vocab={"a": 0}, merges=[]).save_pretrained(folder)
            torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
            torch.save({}, f"{folder}/optimizer.pt")
        assert fetched(transformers.AutoConfig) == ["config.json", "generation_config.json"]
        assert all("safetensors" in name for name in fetched(AutoModelForCausalLM))
        assert fetched(transformers.AutoTokenizer) == ["tokenizer.json", "tokenizer_config.json"]
        assert fetched(type(model), use_safetensors=False) == ["pytorch_model.bin"]

    def saves_resized_embeddings():
        base = from_pretrained(AutoModelForCausalLM, BASE)
        base.resize_token_embeddings(40, mean_resizing=False)
        peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("resized")
        assert any("wte" in name for name in tffs.load_tensors("resized/adapter_model.safetensors"))
        from_pretrained(peft.AutoPeftModelForCausalLM, f"{BUCKET}/whole-adapter").save_pretrained(
            "b"
        )
        for folder in "resized", "b":
            config = json.loads(Path(folder, "adapter_config.json").read_text())
            assert config["base_model_name_or_path"] == BASE

    def loads_an_adapter_whose_base_is_gone():
        config = json.loads(Path("b/adapter_config.json").read_text())
        whole = adapter_of(from_pretrained(AutoModelForCausalLM, "b"))
        config["base_model_name_or_path"] = os.path.abspath("gone")
        Path("b/adapter_config.json").write_text(json.dumps(config))
        with pytest.raises(FileNotFoundError, match="model=base"):
            from_pretrained(AutoModelForCausalLM, "b")
        base = from_pretrained(AutoModelForCausalLM, BASE)
        assert adapter_of(from_pretrained(peft.PeftModel, "b", model=base)) == whole

    cases = [each for each in locals().values() if callable(each)]
    on_machines(1, lambda: [case() for case in cases])


def publish(name):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    tiny = partial(transformers.GPT2LMHeadModel, transformers.GPT2Config(**sizes, **ends))
    with tffs.staged(BASE) as folder:
        (AutoModelForCausalLM.from_pretrained(name) if name else tiny()).save_pretrained(folder)
    for name, count in ("train", SAMPLES), ("test", 3):
        tffs.write_bytes(f"{BUCKET}/{name}.txt", "\n".join(map(str, range(count))).encode())


if __name__ == "__main__":
    torch.set_num_threads(1)
    # These import much on first use, which every child would do again.
    _ = transformers.GPT2LMHeadModel, transformers.AutoTokenizer, torch.optim.Adam([torch.zeros(1)])
    model = "".join(sys.argv[2:])
    Child(partial(publish, model), seconds=500).result()
    with HostileProxy({"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "verify": None}) as proxy:
        killed_in_an_upload(proxy)
        if not model:
            on_one_machine()
            evaluated_exactly()
            resumed_at_another_size()
            denied_at_any_write(proxy)
