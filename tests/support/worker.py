"""One rank of a `worlds.World`. A job is a config, or a call to make."""

import json
import os
import shutil
import signal
import sys
from dataclasses import asdict
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

from megatron_ptune import Callback, RunInterruptedError, load, sweep, train
from megatron_ptune.inference.engine import drawing
from megatron_ptune.training.train_step import TrainStep
from tests.support.devices import counted_waits
from tests.support.runs import make_train_step, run_folder
from tests.support.steps import record_steps


def train_until(config, last_step):
    """Train, and have the last rank signal itself in the middle of `last_step`."""
    step = TrainStep.run
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

    def signalled_step(self, rows, number, *rest):
        if number == last_step and is_last_rank:
            os.kill(os.getpid(), signal.SIGUSR1)
        return step(self, rows, number, *rest)

    with (
        patch.object(TrainStep, "run", signalled_step),
        pytest.raises(RunInterruptedError, match=f"SIGUSR1 after step {last_step}"),
    ):
        train(config)


def record_waits(config, record):
    """Those of a step whose graphs are captured already."""
    plan, train_step = make_train_step(config)
    train_step.run(plan.data.batch(0), 1, 0.01)
    with counted_waits() as waits:
        train_step.run(plan.data.batch(0), 2, 0.01)
    Path(f"{record}.{os.environ['RANK']}").write_text(json.dumps(waits))


_load_once = cache(load)


def call_and_record(method, archive, overrides, inputs, options, record, keep):
    """See `parity.Call.job`."""
    model = (_load_once if keep else load)(archive, tuple(overrides))
    result = getattr(model, method)(inputs, **options)
    path = Path(f"{record}.{os.environ['RANK']}")
    path.write_text(json.dumps(result, default=asdict))


def call_sampling_otherwise(job):
    """Each rank but the first draws other tokens, as a GPU's rounding can make it."""
    draw, offset = drawing.next_tokens, int(os.environ["RANK"])
    with patch.object(drawing, "next_tokens", lambda *x: (draw(*x) - offset).abs()):
        call_and_record(**job)


class _Stopping(Callback):
    def should_stop(self):
        return True


def do(job):
    if (source := job.pop("copy_run", None)) and os.environ["RANK"] == "0":
        # The other ranks may still be writing that run's status.
        shutil.copytree(source, run_folder(job), ignore=shutil.ignore_patterns("*status*"))
    if last_step := job.pop("stop_after", None):
        train_until(job, last_step)
    elif record := job.pop("weigh", None):
        stage = make_train_step(job)[1].runner.model.stage
        layers = (m.matrix for m in stage.layers.modules() if hasattr(m, "matrix"))
        count = sum(matrix.dense().numel() for matrix in layers)
        Path(f"{record}.{os.environ['RANK']}").write_text(str(count))
    elif record := job.pop("weigh_table", None):
        model = make_train_step(job)[1].runner.model.stage.model.model
        count = model.embed_tokens_per_layer.weight.numel()
        Path(f"{record}.{os.environ['RANK']}").write_text(str(count))
    elif record := job.pop("count_waits", None):
        record_waits(job, record)
    elif record := job.pop("record_steps", None):
        record_steps(job, record)
    elif varied := job.pop("sweep", None):
        sweep(job, varied)
    elif job.pop("last_rank_stops", False):
        is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        train(job, callbacks=[_Stopping()] * is_last)
    elif job.pop("samples_otherwise", False):
        call_sampling_otherwise(job)
    elif "method" in job:
        call_and_record(**job)
    else:
        train(job)


if __name__ == "__main__":
    rank = os.environ["RANK"]
    with Path(sys.argv[1], f"requests-{rank}").open() as pipe:
        for line in pipe:
            request = Path(line.strip())
            for job in json.loads(request.read_text()):
                do(job)
            request.with_suffix(f".{rank}").touch()
