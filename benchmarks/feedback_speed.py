"""A step of DPO and of GRPO beside TRL's, with the same LoRA: its time, and the peak memory.

Each side is a process of its own, which takes the same rows in the same order.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import feedback_cases as cases
from benchmarks.markdown import Json
from benchmarks.recording import record
from benchmarks.score_cells import CHAT_MODEL

_STEPS, _WARM_UP = 3, 1
_BATCHES = {"e2e": 4, "squad": 2}
_ANSWERS, _ANSWER_TOKENS, _RANK = 8, 32, 16
_RATE = 1e-6  # so that both sides keep sampling from one distribution
_MATMULS = {"ours": "auto", "ours-same-matmul": "torch"}
_SIDES = (*_MATMULS, "trl", "trl-checkpointing")


def rows_of(data: Path, name: str) -> list[cases.Row]:
    rows = cases.read_rows(data / name, "validation")[: _STEPS * _BATCHES[name]]
    if name == "squad":
        rows = [{"mr": f"{x['context']}\n{x['question']}", "text": x["answer"]} for x in rows]
    return cases.judged_descriptions(rows)


def word_overlap(prediction: str, row: cases.Row) -> float:
    """The reward. Its small second term leaves no group with equal rewards, which we would skip."""
    return len({*prediction.split()} & {*row["chosen"].split()}) + len(prediction) / 1000


def our_seconds(objective: str, rows: list[cases.Row], scratch: str, matmul: str) -> list[float]:
    import megatron_ptune

    settings: dict[str, Any] = {"trainer.max_steps": _STEPS, "trainer.precision": 32}
    settings |= {"model.global_batch_size": len(rows) // _STEPS, "model.optim.adapter_lr": _RATE}
    settings |= {"model.data.shuffle": False, "model.data.validation_share": 0}
    settings["model.matmul"] = matmul
    reward = None
    if objective == "grpo":
        reward = f"{__file__}:word_overlap"
        settings["model.task_templates.0.tokens_to_generate"] = _ANSWER_TOKENS
    archive = megatron_ptune.train(
        None, settings, backbone=CHAT_MODEL, data=rows, output=scratch, reward=reward
    )
    lines = archive.with_name("metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line)["step_seconds"] for line in lines]


def trl_seconds(objective: str, rows: list[cases.Row], scratch: str, *, lean: bool) -> list[float]:
    import datasets
    import peft
    import transformers
    import trl

    seconds: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds[-1] += time.perf_counter()

    def turn(role: str, text: str) -> list[Json]:
        return [{"role": role, "content": text}]

    def reward(completions: list[list[Json]], chosen: list[list[Json]], **_: Any) -> list[float]:
        pairs = zip(completions, chosen, strict=True)
        return [word_overlap(x[0]["content"], {"chosen": y[0]["content"]}) for x, y in pairs]

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: turn(role, row[key]) for key, role in roles.items()} for row in rows]
    settings: Json = {"output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": []}
    settings |= {"max_steps": _STEPS, "learning_rate": _RATE, "save_strategy": "no"}
    settings |= {"gradient_checkpointing": lean, "model_init_kwargs": {"dtype": "float32"}}
    shared: Json = {"train_dataset": datasets.Dataset.from_list(chats), "callbacks": [Clock()]}
    shared["peft_config"] = peft.LoraConfig(
        r=_RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    # A pass for each row needs the least memory and padding, and is as fast on a CPU.
    settings |= {"gradient_accumulation_steps": len(rows) // _STEPS, "pad_to_multiple_of": None}
    if objective == "dpo":
        settings |= {"precompute_ref_log_probs": True, "train_sampling_strategy": "sequential"}
        pairs = trl.DPOConfig(per_device_train_batch_size=1, **settings)
        trl.DPOTrainer(CHAT_MODEL, args=pairs, **shared).train()
    else:
        settings |= {"num_generations": _ANSWERS, "max_completion_length": _ANSWER_TOKENS}
        groups = trl.GRPOConfig(
            per_device_train_batch_size=_ANSWERS, shuffle_dataset=False, **settings
        )
        trl.GRPOTrainer(CHAT_MODEL, reward, groups, **shared).train()
    return seconds


def run_side(side: str, objective: str, rows: list[cases.Row]) -> Json:
    with tempfile.TemporaryDirectory() as scratch:
        if side in _MATMULS:
            seconds = our_seconds(objective, rows, scratch, _MATMULS[side])
        else:
            seconds = trl_seconds(objective, rows, scratch, lean=side != "trl")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": round(fmean(seconds[_WARM_UP:]), 2), "mb": round(peak * 1024 / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds e2e and squad")
    parser.add_argument("--side", nargs=3, help="one process: its side, objective and data set")
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options, results = parser.parse_args(), []
    if options.side:
        side, objective, name = options.side
        print(json.dumps(run_side(side, objective, rows_of(options.data, name))))
        return
    command = [sys.executable, "-m", "benchmarks.feedback_speed", "--data", str(options.data)]
    for objective in ("dpo", "grpo"):
        for name, batch in _BATCHES.items():
            results.append({"objective": objective, "data": name, "batch": batch})
            for side in _SIDES:
                output = subprocess.check_output([*command, "--side", side, objective, name])
                results[-1][side] = json.loads(output.splitlines()[-1])
            print(json.dumps(results[-1]), flush=True)
    if options.record:
        record("feedback_speed", "make bench-feedback-speed DATA=FOLDER", results)


if __name__ == "__main__":
    main()
