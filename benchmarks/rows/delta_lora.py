"""What a later save of a LoRA run sends, with the frozen base in its state."""

from functools import partial

from benchmarks.row import Row
from benchmarks.rows._training import MODEL_BYTES, STEPS, check, saving, train
from benchmarks.targets import AtMost

row = Row(
    title="A later save of distilgpt2 with a LoRA of rank 16, in bfloat16",
    prepare=partial(train, name="lora", rate=2e-4, dtype="bfloat16", lora=True),
    check=check,
    targets=[AtMost("bytes_up", 0.05 * MODEL_BYTES, "sends at most 5% of the model")],
    repeats=3,
    contenders={"tffs": partial(saving, "lora", STEPS), "tffs-whole": partial(saving, "lora", 0)},
)
