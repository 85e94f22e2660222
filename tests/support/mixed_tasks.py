"""One archive whose tasks have prompts, adapters of several ranks, or both."""

from megatron_ptune import train
from tests.support.processes import ptune
from tests.support.runs import DEEP, DEEP_LORA, KIND_TASK, LORA, make_config, records, write_rows

_FAST = {"model.optim.lr": 0.05, "trainer.max_steps": 2, "model.data.validation_ds": []}
METHODS = {
    "small": LORA,
    "large": LORA | {"model.lora.rank": 11},
    "mlp": LORA | {"model.lora.targets": "mlp", "model.seed": 1},
    "attention": LORA | {"model.lora.targets": "attention"},
    "both": DEEP_LORA | {"model.optim.adapter_lr": 0.05},
    "deep": DEEP,
    "shallow": {},
}
# All tasks ask the same, so that one which read another's cached keys would show.
ROWS = [row | {"taskname": task} for row in records(2) for task in METHODS]


def mixed_archive(folder, backbone):
    """Each task also has an archive of its own, in the run folder `TASK/run`."""
    archives = []
    for task, changes in METHODS.items():
        template = KIND_TASK | {"taskname": task}
        config = make_config(folder / task, backbone, _FAST | changes, [template])
        write_rows(folder / task / "train.jsonl", records(11, [task]))
        archives.append(train(config))
    ptune("prompts", "merge", *archives, "--output", folder / "mixed.ptune")
    return folder / "mixed.ptune"
