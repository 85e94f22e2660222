"""The bytes in tensors, which are the same in every run, as a process's memory is not."""

from itertools import accumulate

import torch

from tests.support.models import write_model
from tests.support.runs import KIND_TASK, make_config, make_train_step, records, write_rows

POSITIONS = 32_000


def write_long_model(folder, name, **changes):
    folder.mkdir()
    positions = "n_positions" if name == "gpt2" or "t5" in name else "max_position_embeddings"
    return write_model(folder, name, **{positions: POSITIONS}, **changes)


def long_rows_config(folder, backbone, rows, words, changes=None, virtual_tokens=4):
    """One step, of one microbatch, whose rows differ from their first word, a number."""
    settings = {"trainer.max_steps": 1, "model.data.validation_ds": []}
    settings |= {"model.global_batch_size": rows, "model.micro_batch_size": rows}
    settings |= {"model.data.max_seq_length": POSITIONS}
    task = KIND_TASK | {"total_virtual_tokens": virtual_tokens}
    config = make_config(folder, backbone, settings | (changes or {}), [task])
    texts = [row | {"text": f"{n:02}" + " the" * words} for n, row in enumerate(records(rows))]
    write_rows(folder / "train.jsonl", texts)
    return config


def peak_of_a_step(config):
    """The plan, and the most that its step's tensors take at once."""
    plan, train_step = make_train_step(config)
    with torch.profiler.profile(profile_memory=True) as profile:
        train_step.run(plan.data.batch(0), 1, 0.01)
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return plan, max(accumulate(event.nbytes() for event in events))
