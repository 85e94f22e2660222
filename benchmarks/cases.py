"""What is measured: a backbone, a folder of data, and the sizes."""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from megatron_ptune.config.specs.execution import KernelChoice
from megatron_ptune.parallel.world import join_world
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.training.build import build_train_step
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.train_step import TrainStep

GPT2, T5, SMOL = "openai-community/gpt2", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M"
_WARM_UP = 2


@dataclass(frozen=True)
class Case:
    backbone: str
    data: Path
    """A folder with training.jsonl and test.jsonl. A row's last field is its answer."""
    batch: int = 16
    virtual_tokens: int = 20
    deep: bool = False
    max_length: int | None = None
    """Longer rows are truncated. By default, to the backbone's positions."""
    pretrained: Pretrained | None = None
    """Supplies the weights, for a backbone whose folder has none."""

    def __str__(self) -> str:
        prompt = f"V={self.virtual_tokens}{' deep' if self.deep else ''}"
        return f"{Path(self.backbone).name}, {self.data.name} × {self.batch}, {prompt}"

    def config(self) -> dict[str, Any]:
        with (self.data / "training.jsonl").open(encoding="utf-8") as file:
            row = json.loads(file.readline())
        name = row.pop("taskname", "task")
        template = " ".join(f"{field.capitalize()}: {{{field}}}" for field in row)
        *inputs, answer = row
        task = {
            "taskname": name,
            "prompt_template": f"{'<|VIRTUAL_PROMPT_0|>' if self.virtual_tokens else ''}{template}",
            "total_virtual_tokens": self.virtual_tokens,
            "answer_field": answer,
            "truncate_field": max(inputs, key=lambda field: len(str(row[field]))),
        }
        data = {
            "allow_unknown_answers": True,  # T5 cannot spell a few of squad's
            "train_ds": str(self.data / "training.jsonl"),
            "max_seq_length": self.max_length,
            "add_bos": False,  # PEFT can put nothing before the virtual tokens
        }
        return {
            "trainer": {"precision": 32},
            "model": {
                "language_model_path": self.backbone,
                "global_batch_size": self.batch,
                "task_templates": [task],
                "virtual_prompt_style": "deep-prompt-tuning" if self.deep else "prompt-tuning",
                "data": data,
            },
        }

    def plan(self, *overrides: str) -> RunPlan:
        """Its prompt starts as plain embeddings, as the peer's would."""
        is_shallow = self.virtual_tokens and not self.deep
        start = ["model.prompt_tuning.start_scale=1"] if is_shallow else []
        job = read_job(self.config(), [*start, *overrides])
        backbone, placement = open_job(job)
        if self.pretrained is not None:
            backbone = replace(backbone, pretrained=self.pretrained)
        return plan_run(job, backbone, placement)

    def train_step(self, *overrides: str) -> tuple[RunPlan, TrainStep, KernelChoice]:
        plan = self.plan(*overrides)
        train_step, run = build_train_step(plan, join_world(plan.placement))
        return plan, train_step, run.kernels

    def step_seconds(self, variants: Mapping[str, Sequence[str]], steps: int) -> dict[str, float]:
        """Returns the median step under each list of overrides. They take turns on each batch."""
        built = {name: self.train_step(*overrides) for name, overrides in variants.items()}
        seconds = defaultdict(list)
        for step in range(_WARM_UP + steps):
            for name, (plan, train_step, _) in built.items():
                rows, started = plan.data.batch(step * self.batch), time.perf_counter()
                train_step.run(rows, step + 1, train_step.peak_lr)
                seconds[name].append(time.perf_counter() - started)
        return {name: round(median(x[_WARM_UP:]), 3) for name, x in seconds.items()}

    def labels(self) -> dict[str, Any]:
        """As a results file names it."""
        return {
            "backbone": Path(self.backbone).name,
            "data": self.data.name,
            "batch": self.batch,
            "virtual_tokens": self.virtual_tokens,
        }


def case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="with --backbone, one data folder; without, a folder of clinc-domain, e2e and squad",
    )
    parser.add_argument(
        "--backbone", help="a hub name, a folder, or a random one as in random:1.1B"
    )
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--virtual-tokens", type=int, default=20)
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    return parser


def chosen_cases(options: argparse.Namespace, standard: list[Case], scratch: Path) -> list[Case]:
    if options.backbone is None:
        return standard
    backbone = options.backbone
    if backbone.startswith("random:"):
        from benchmarks.random_backbone import write_random_backbone

        size = backbone.removeprefix("random:")
        backbone = str(write_random_backbone(scratch / f"random-{size}", size, options.data))
    return [Case(backbone, options.data, options.batch, options.virtual_tokens)]


def gpu_name() -> str:
    return f"1 {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
