"""Validation loss on free text: our prefix and our adapter, beside PEFT's LoRA."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import megatron_ptune
from benchmarks.cases import T5, Case
from benchmarks.peer_tuning import peer_validation_loss, tune_peer
from megatron_ptune.training.auto.method_choice import method_overrides
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RATES = {
    (T5, "e2e"): (0.001, 0.003, 0.01),
    ("distilbert/distilgpt2", "e2e"): (0.001, 0.003, 0.01),
    (CHAT_MODEL, "squad"): (0.0003, 0.001, 0.003),
}
OURS = {"deep-loss": "prefix", "adapter-loss": "lora"}
LORA = "lora-loss"

_STEPS, _BATCH = 100, 8


@dataclass(frozen=True)
class LossTrial:
    backbone: str
    data: Path
    method: str
    variant: float
    """Our seed, or LoRA's rate."""

    def __str__(self) -> str:
        return f"{Path(self.backbone).name} {self.data.name} {self.method} {self.variant}"

    def run(self) -> float:
        """Returns the validation loss after the last step."""
        with tempfile.TemporaryDirectory() as folder:
            config = self._config(Path(folder))
            if self.method in OURS:
                settings = [*method_overrides(OURS[self.method]), f"model.seed={self.variant}"]
                return _our_loss(config, settings)
            job = read_job(config)
            plan = plan_run(job, *open_job(job))
            return peer_validation_loss(plan, tune_peer(plan, self.variant))

    def _config(self, folder: Path) -> dict[str, Any]:
        config = Case(self.backbone, self.data, _BATCH, deep=True).config()
        model = config["model"]
        del model["task_templates"][0]["total_virtual_tokens"]
        model["data"]["validation_ds"] = str(self.data / "validation.jsonl")
        if self.backbone == CHAT_MODEL:
            model["task_templates"] = [{"taskname": self.data.name, "messages_field": "messages"}]
            model["data"] = {
                key: _as_conversations(Path(model["data"][key]), folder)
                for key in ("train_ds", "validation_ds")
            }
        config["trainer"]["max_steps"] = _STEPS
        config["exp_manager"] = {"explicit_log_dir": str(folder / "run"), "report_rows": 0}
        return config


def loss_trials(data: Path) -> Iterator[LossTrial]:
    for (backbone, name), rates in LORA_RATES.items():
        yield from (LossTrial(backbone, data / name, LORA, rate) for rate in rates)
        yield from (LossTrial(backbone, data / name, method, 1234) for method in OURS)


def _as_conversations(path: Path, folder: Path) -> str:
    """The last field is the assistant's turn, and the others are the user's."""
    lines = []
    for line in path.read_text("utf-8").splitlines():
        *inputs, answer = (x for key, x in json.loads(line).items() if key != "taskname")
        turns = {"user": "\n\n".join(inputs), "assistant": answer}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        lines.append(json.dumps({"messages": messages}) + "\n")
    (folder / path.name).write_text("".join(lines), "utf-8")
    return str(folder / path.name)


def _our_loss(config: dict[str, Any], overrides: list[str]) -> float:
    archive = megatron_ptune.train(config, overrides)
    last = json.loads(archive.with_name("metrics.jsonl").read_text().splitlines()[-1])
    return last["val_loss"]
