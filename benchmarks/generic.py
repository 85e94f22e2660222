"""A Llama forced through the generic family, beside our own family and PEFT."""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar
from unittest.mock import patch

import torch
import transformers

import megatron_ptune
from benchmarks.cases import SMOL, Case, gpu_name
from benchmarks.peer_tuning import PeerRun
from benchmarks.recording import record
from megatron_ptune.model.families.generic import GENERIC
from megatron_ptune.training.auto.method_choice import method_overrides

T = TypeVar("T")

_NEW_TOKENS = 32


def by_family(make: Callable[[], T]) -> dict[str, T]:
    with patch("megatron_ptune.model.backbone.describe", GENERIC.describe):
        generic = make()
    return {"own": make(), "generic": generic}


def in_turn(sides: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    """Returns each side's median time, after a first round that does not count."""
    seconds = defaultdict(list)
    for number in range(1 + rounds):
        for name, side in sides.items():
            started = time.perf_counter()
            side(number)
            seconds[name].append(time.perf_counter() - started)
    return {f"{name}_seconds": round(median(x[1:]), 3) for name, x in seconds.items()}


def steps(case: Case, rounds: int) -> dict[str, float]:
    built = by_family(partial(case.train_step, *method_overrides("lora")))

    def step(family: str, number: int) -> None:
        plan, train_step, _ = built[family]
        train_step.run(plan.data.batch(number * case.batch), number + 1, 0.0)

    peer = PeerRun(built["own"][0], 0.0)
    return in_turn({name: partial(step, name) for name in built} | {"peft": peer.step}, rounds)


def decoding(backbone: str, texts: list[str], batch: int, rounds: int) -> dict[str, float]:
    models = by_family(partial(megatron_ptune.load, backbone=backbone))
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    theirs = transformers.AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)

    def ours(family: str, number: int) -> None:
        models[family].generate(
            texts[number * batch :][:batch],
            tokens_to_generate=_NEW_TOKENS,
            min_tokens_to_generate=_NEW_TOKENS,
            max_draft_tokens=0,
        )

    def peer(number: int) -> None:
        inputs = tokenizer(texts[number * batch :][:batch], return_tensors="pt", padding=True)
        lengths = dict.fromkeys(["max_new_tokens", "min_new_tokens"], _NEW_TOKENS)
        theirs.generate(**inputs, **lengths, do_sample=False, pad_token_id=tokenizer.eos_token_id)

    return in_turn({name: partial(ours, name) for name in models} | {"peft": peer}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds e2e and squad")
    parser.add_argument("--backbone", default=SMOL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options, results = parser.parse_args(), []
    for data, batch in (("e2e", 8), ("squad", 4)):
        case = Case(options.backbone, options.data / data, batch, virtual_tokens=0)
        results.append({"name": f"Step, {data} × {batch}"} | steps(case, options.rounds))
    lines = (options.data / "squad/training.jsonl").read_text("utf-8").splitlines()
    texts = [json.loads(line)["question"] for line in lines]
    for batch in (1, 32):
        seconds = decoding(options.backbone, texts, batch, options.rounds)
        results.append({"name": f"Decoding × {batch}"} | seconds)
    print(json.dumps(results, indent=1))
    if options.record:
        record("generic", "make bench-generic DATA=FOLDER", results, gpu_name())


if __name__ == "__main__":
    main()
