"""Modules and optimizers on gloo ranks: python -m tests.interop.objects_job URL FOLDER"""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import tffs
import tffs.cli
from tests.interop.ranks_job import launch
from tests.support.tensors import assert_same

SIZES = {"hidden_size": 128, "intermediate_size": 172, "num_hidden_layers": 2}
CONFIG = LlamaConfig(vocab_size=16_001, num_attention_heads=4, tie_word_embeddings=True, **SIZES)


class RowWise(torch.optim.Optimizer):
    """Its state is sharded, but not shaped like the parameters. It decays them at any rate."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                rows = each.grad.unsqueeze(-1).sum(dim=1, keepdim=True)
                self.state[each]["rows"] = self.state[each].get("rows", 0) + rows
                each.mul_(0.9).sub_(each.grad, alpha=self.param_groups[0]["lr"])


OPTIMIZERS = torch.optim.AdamW, RowWise


def whole(state):
    """Copies of a dict's whole tensors."""
    full = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    return {name: tensor.detach().clone() for name, tensor in full.items()}


def sharded(model, *layers):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *layers, model:
        fully_shard(module, mesh=mesh)
    return model


def build(kind, seed, wrap=sharded):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 4))
    model.unused = torch.nn.Parameter(torch.rand(3))
    model = wrap(model)
    optimizer = kind(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 + seed)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def train(state):
    """Two steps, the same on every rank. Returns all that they depend on and change."""
    for _ in range(2):
        state["model"](torch.ones(2, 5)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return values(state)


def values(state):
    return {
        "model": list(whole(state["model"].state_dict()).values()),
        "moments": {k: whole(v) for k, v in state["optimizer"].state_dict()["state"].items()},
        "rest": [state["optimizer"].param_groups[0]["lr"], state["scaler"].get_scale()],
    }


def save_runs(url, world):
    for kind in OPTIMIZERS:
        manager = tffs.CheckpointManager(f"{url}/{kind.__name__}", group=world)
        expected = [train(state := build(kind, 0))]
        manager.save(1, state, wait=False)
        weights, moments = get_state_dict(state["model"], state["optimizer"])
        manager.save(2, state | {"model": weights, "optimizer": moments})
        expected.append(train(state))
        assert 0 not in expected[0]["moments"]
        tffs.save_checkpoint(f"{url}/{kind.__name__}.expected", expected, group=world)


def resume_runs(url, world):
    for kind in OPTIMIZERS:
        manager = tffs.CheckpointManager(f"{url}/{kind.__name__}", group=world)
        saved, trained = tffs.load_checkpoint(f"{url}/{kind.__name__}.expected")
        state = build(kind, 1)
        before = values(state)["model"]
        hook = state["optimizer"].register_step_pre_hook(lambda *_: pytest.fail("It stepped"))
        manager.restore(1, into={"optimizer": state["optimizer"]})
        assert_same(values(state)["model"], before)
        assert all(each.grad is None for each in state["model"].parameters())
        hook.remove()
        for step, into in (1, build(kind, 1)), (2, build(kind, 1)), (1, state), (1, state):
            manager.restore(step, into=into)
            assert_same(values(into), saved)
            torch.testing.assert_close(train(into), trained)


class Holder:
    """An object whose state has the plain dicts of others."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def dicts_are_filled_or_refused(url, world):
    manager = tffs.CheckpointManager(f"{url}/AdamW", group=world)
    saved, _ = tffs.load_checkpoint(f"{url}/AdamW.expected")
    with pytest.raises(ValueError, match=r"state\['optimizer'\].* the optimizer itself"):
        manager.restore(1, into=Holder(state := build(OPTIMIZERS[0], 1)))
    train(state)
    for into in state, (plain := build(OPTIMIZERS[0], 1, lambda model: model)):
        manager.restore(1, into=Holder(into))
        assert_same(values(into), saved)
    _, named = get_state_dict(state["model"], state["optimizer"])
    prefixed = torch.nn.parallel.DistributedDataParallel(plain["model"]).state_dict()
    for into in {"optimizer": named}, {"model": prefixed}:
        with pytest.raises(KeyError, match="module or optimizer itself"):
            manager.restore(1, into=into)


def wrappers_change_no_name(url, world):
    def wrap(model):
        model[0] = torch.compile(model[0], backend="eager")
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    saved, _ = tffs.load_checkpoint(f"{url}/AdamW.expected")
    tffs.CheckpointManager(f"{url}/AdamW").restore(into=(ddp := build(OPTIMIZERS[0], 1, wrap)))
    assert_same(values(ddp), saved)
    tffs.save_checkpoint(f"{url}/ddp", ddp, group=world)
    tffs.save_checkpoint(f"{url}/prefixed", ddp | {"model": ddp["model"].state_dict()}, group=world)
    for name, wrapper in ("ddp", lambda model: model), ("prefixed", wrap):
        tffs.load_checkpoint(f"{url}/{name}", into=(into := build(OPTIMIZERS[0], 2, wrapper)))
        assert_same(values(into), saved)
    with pytest.raises(ValueError, match=r"groups have \[2\] parameters, and \[5\]"):
        fewer = torch.optim.AdamW(torch.nn.Linear(5, 7).parameters())
        tffs.load_checkpoint(f"{url}/ddp", into={"optimizer": fewer})


def import_and_export(url, world):
    with torch.device("meta"):
        model = LlamaForCausalLM(CONFIG)
    sharded(model, *model.model.layers).to_empty(device="cpu")
    fs = tffs.FileSystem()
    tffs.load_checkpoint(f"{url}/base", into=model, cast=True, group=world, fs=fs)
    share = tffs.stat(f"{url}/base/model.safetensors").size / world.size()
    own = fs.metrics()["bytes_fetched"]
    assert share * 0.95 < own < share + (1 << 20), (own, share)
    assert model.lm_head.weight.dtype == torch.float32
    options = {"dtype": torch.bfloat16, "max_shard_size": "200KB", "group": world}
    tffs.save_tensors(f"{url}/export", model, **options)


def on_ranks(size, url, *cases):
    def work():
        dist.init_process_group("gloo")
        for case in cases:
            case(url, dist.group.WORLD)
        dist.barrier()
        os._exit(0)

    assert launch(size, work) == [0] * size


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    url, folder = sys.argv[1:]
    (base := LlamaForCausalLM(CONFIG).bfloat16()).save_pretrained(f"{folder}/base")
    assert tffs.cli.main(["cp", "-r", f"{folder}/base", f"{url}/base"]) == 0
    on_ranks(2, url, save_runs)
    cases = resume_runs, dicts_are_filled_or_refused, wrappers_change_no_name, import_and_export
    on_ranks(3, url, *cases)
    assert tffs.cli.main(["cp", "-r", f"{url}/export", f"{folder}/export"]) == 0
    assert "lm_head.weight" not in tffs.load_tensors(f"{folder}/export")
    CONFIG.save_pretrained(f"{folder}/export")
    loaded, found = LlamaForCausalLM.from_pretrained(
        f"{folder}/export", dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(found.values()), found
    assert_same(dict(loaded.state_dict()), dict(base.state_dict()))
