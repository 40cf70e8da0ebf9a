"""Steps of distilgpt2 under AdamW, trained once for the `delta_` rows, and saves of them."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import clients
from benchmarks.row import SelfTimed, Work
from benchmarks.venue import Venue

MODEL = "distilbert/distilgpt2"
MODEL_BYTES = 2 * 81_912_576  # In bfloat16.
RUN = "run"

# AdamW's first steps move every weight by the whole rate, so they are left out.
WARM_UP, STEPS = 10, 6


def train(venue: Venue, name: str, rate: float, dtype: str, *, lora: bool = False) -> None:
    """Keeps each step's weights in that dtype. The master weights are float32."""
    import peft
    import torch
    import transformers

    import tffs

    if (venue.scratch / f"{name}-{STEPS - 1}").exists():
        return
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if lora:
        config = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    text = (Path(__file__).parents[2] / "docs" / "files.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    for step, batch in zip(range(-WARM_UP, STEPS), torch.tensor(tokens).split(128), strict=False):
        model.train()(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= 0:
            state = {n: p.detach().to(getattr(torch, dtype)) for n, p in model.named_parameters()}
            tffs.save_tensors(venue.scratch / f"{name}-{step}", state)


def steps_of(venue: Venue, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """One state, which changes in place as a model does."""
    import tffs

    state = tffs.load_tensors(venue.scratch / f"{name}-0")
    for step in range(STEPS):
        yield step, tffs.load_checkpoint(venue.scratch / f"{name}-{step}", into=state)


def saving(
    name: str, deltas: int, venue: Venue, until_done: Callable[[int], float] | None = None
) -> Work:
    """The mean time and traffic of the steps after the first. `until_done` says when one ended."""
    import tffs

    manager = tffs.CheckpointManager(
        venue.url(RUN), keep=2, deltas=deltas, fs=clients.tffs_filesystem(venue)
    )

    def work() -> SelfTimed:
        times, first = [], None
        for step, state in steps_of(venue, name):
            start = time.monotonic()
            manager.save(step, state)
            times.append((until_done(step) if until_done else time.monotonic()) - start)
            first = first or (venue.link and venue.link.traffic())
        traffic = vars(venue.link.traffic() - first) if venue.link and first else {}
        figures = {key: total // (STEPS - 1) for key, total in traffic.items()}
        return SelfTimed(statistics.mean(times[1:]), state, figures)

    return work


def check(state: dict[str, Any], venue: Venue) -> bool:
    """Reads the last step back, and deletes the run so that the next contender starts afresh."""
    import tffs

    fs = clients.tffs_filesystem(venue.direct())
    _, restored = tffs.CheckpointManager(venue.url(RUN), fs=fs).restore()
    fs.rmtree(venue.url(RUN))
    return is_same(state, restored)


def is_same(state: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(other[name].tobytes() == value.tobytes() for name, value in state.items())
