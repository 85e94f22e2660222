"""One whole run of a cell, ours or PEFT's, on the same rows in the same order."""

import json
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

import megatron_ptune
from benchmarks.cases import Case
from benchmarks.markdown import Json
from benchmarks.peer_tuning import PeerRun, peer_test_accuracy, peer_validation_loss
from benchmarks.score_cells import (
    ADAPTER,
    CHAT_MODEL,
    PASSAGES,
    PEFT_LORA,
    PEFT_PROMPT,
    SQUAD,
    WHITENING,
    Cell,
    Run,
)
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.parallel.world import join_world
from megatron_ptune.training.auto.method_choice import method_overrides
from megatron_ptune.training.build import build_train_step
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.training.whitening_setup import whiten_adapters

_CLASS_BATCH, _TEXT_BATCH = 16, 8
_TIMED_STEPS = 9


def score(run: Run, data: Path) -> float:
    """Returns the score after the last step."""
    cell = run.cell
    overrides = [f"trainer.max_steps={run.steps or cell.steps}", f"model.seed={run.seed}"]
    with tempfile.TemporaryDirectory() as scratch:
        config = _config(cell, data, Path(scratch))
        if run.rate is None:
            return _our_score(cell, config, [*method_overrides(run.method), *overrides])
        plan, prompt = _plan(config, overrides), None
        if run.method == PEFT_PROMPT:  # it gets our start, which only helps it
            (start,) = _train_step(plan).table.finished().values()
            prompt = torch.tensor(start["embeddings"])
        peer = PeerRun(plan, run.rate, prompt)
        for step in range(cell.steps):
            peer.step(step)
        return (peer_test_accuracy if cell.has_classes else peer_validation_loss)(plan, peer.model)


def step_seconds(cell: Cell, data: Path) -> dict[str, float]:
    """Returns the median step of our adapter and of LoRA, which take turns on the same batches.

    With them is the time that our whitening takes, once in a run.
    """
    with tempfile.TemporaryDirectory() as scratch:
        config = _config(cell, data, Path(scratch))
        plan = _plan(config, method_overrides(ADAPTER))
        ours, peer, seconds = _train_step(plan), PeerRun(plan, 0.0), defaultdict(list)
        started = time.perf_counter()
        whiten_adapters(ours, plan.prompts.tasks, plan.data.training)
        seconds[WHITENING].append(time.perf_counter() - started)
        for step in range(_TIMED_STEPS):
            started = time.perf_counter()
            ours.run(plan.data.batch(step * plan.loop.batch.global_size), step + 1, 0.0)
            between = time.perf_counter()
            peer.step(step)
            seconds[ADAPTER].append(between - started)
            seconds[PEFT_LORA].append(time.perf_counter() - between)
    return {method: round(median(times), 3) for method, times in seconds.items()}


def _our_score(cell: Cell, config: Json, overrides: list[str]) -> float:
    archive = megatron_ptune.train(config, overrides)
    if cell.has_classes:
        return json.loads((archive.parent / "test.json").read_text())["accuracy"]
    (task,) = read_archive(archive).tasks.values()
    return task.tuning.validation["val_loss"] or math.inf


def _plan(config: Json, overrides: list[str]) -> RunPlan:
    job = read_job(config, overrides)
    return plan_run(job, *open_job(job))


def _train_step(plan: RunPlan) -> TrainStep:
    return build_train_step(plan, join_world(plan.placement))[0]


def _config(cell: Cell, data: Path, scratch: Path) -> Json:
    folder = data / cell.data
    if cell.data == PASSAGES:
        folder = rewritten(data / SQUAD, scratch / PASSAGES, passage_for_question)
    config = Case(cell.backbone, folder, _CLASS_BATCH if cell.has_classes else _TEXT_BATCH).config()
    config["trainer"]["precision"] = cell.precision
    model = config["model"]
    if cell.backbone == CHAT_MODEL and not cell.has_classes:
        folder = rewritten(folder, scratch / "conversations", _conversation)
        model["task_templates"] = [{"taskname": cell.data, "messages_field": "messages"}]
        model["data"] = {"train_ds": str(folder / "training.jsonl")}
    split = "test" if cell.has_classes else "validation"
    model["data"][f"{split}_ds"] = str(folder / f"{split}.jsonl")
    if cell.data == PASSAGES:
        model["data"]["skip_bad_rows"] = True  # two are too long for T5
    if not cell.has_classes:
        config["trainer"]["val_check_interval"] = cell.steps  # so that the last step counts
    config["exp_manager"] = {"explicit_log_dir": str(scratch / "run"), "report_rows": 0}
    return config


def rewritten(source: Path, target: Path, change: Callable[[Json], Json]) -> Path:
    target.mkdir()
    for path in source.glob("*.jsonl"):
        rows = (change(json.loads(line)) for line in path.read_text("utf-8").splitlines())
        (target / path.name).write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    return target


def passage_for_question(row: Json) -> Json:
    return {"question": row["question"], "passage": row["context"]}


def _conversation(row: Json) -> Json:
    """The last field is the assistant's turn, and the others are the user's."""
    *inputs, answer = (text for field, text in row.items() if field != "taskname")
    turns = {"user": "\n\n".join(inputs), "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
