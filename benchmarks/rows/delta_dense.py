"""What `deltas=` costs where it cannot help."""

from functools import partial

from benchmarks.row import Row
from benchmarks.rows._training import STEPS, check, saving, train
from benchmarks.targets import Within

row = Row(
    title="A later save of distilgpt2 in float32, all of which changes",
    prepare=partial(train, name="dense", rate=2e-5, dtype="float32"),
    check=check,
    targets=[Within(1.15, ["tffs-whole"])],
    contenders={"tffs": partial(saving, "dense", STEPS), "tffs-whole": partial(saving, "dense", 0)},
)
