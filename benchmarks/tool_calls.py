"""`ptune serve` with `tools`, beside the same tokens in and out as plain text."""

import argparse
import asyncio
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import median

import transformers

import megatron_ptune
from benchmarks.cases import gpu_name
from benchmarks.load import Body, Server, replies_in_turn, serving
from benchmarks.recording import record
from examples.shop_agent import ABOUT_ORDERS, TOOLS, conversation
from megatron_ptune.data.tokenization.chat_template import for_transformers
from megatron_ptune.formats.storage.archive import read_archive

_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLIENTS = 32


def tuned_agent(folder: Path, random: Random) -> Path:
    rows = [{"messages": conversation(random), "tools": TOOLS} for _ in range(200)]
    overrides = ["trainer.max_steps=20", "exp_manager.report_rows=0"]
    return megatron_ptune.train(None, overrides, backbone=_BACKBONE, data=rows, output=folder)


def ways_to_ask(archive: Path) -> dict[str, Body]:
    """Returns three bodies that give the model the same tokens. Each lacks only the question."""
    ((name, task),) = read_archive(archive).tasks.items()
    template = for_transformers(task.spec.template.chat_template or "")
    rendered = transformers.AutoTokenizer.from_pretrained(_BACKBONE).apply_chat_template(
        [{"role": "user", "content": "?"}], TOOLS, chat_template=template, tokenize=False
    )
    listing = str(rendered).removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0]
    return {
        "text": {"model": name, "messages": [{"role": "system", "content": listing}]},
        "auto": {"model": name, "messages": [], "tools": TOOLS},
        "required": {"model": name, "messages": [], "tools": TOOLS, "tool_choice": "required"},
    }


def timed(server: Server, body: Body, questions: list[str]) -> dict[str, float]:
    turns = [[*body["messages"], {"role": "user", "content": x}] for x in questions]
    bodies, started = [body | {"messages": x} for x in turns], time.perf_counter()
    replies = asyncio.run(replies_in_turn(server, bodies, _CLIENTS, "chat/completions"))
    return {
        "rows_per_second": len(replies) / (time.perf_counter() - started),
        "tokens": sum(x["usage"]["total_tokens"] for x in replies) / len(replies),
        "calls": sum(x["choices"][0]["finish_reason"] == "tool_calls" for x in replies),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--archive", type=Path, help="the guide's agent, if it is tuned already")
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options, random, rounds = parser.parse_args(), Random(0), defaultdict(list)
    numbers = iter(random.sample(range(1000, 10_000), 9000))  # a repeated one would be cached
    with tempfile.TemporaryDirectory() as scratch:
        archive = options.archive or tuned_agent(Path(scratch), random)
        ways = ways_to_ask(archive)
        with serving(archive) as server:
            for name, body in [*ways.items()] * (1 + options.rounds):
                forms = random.choices(ABOUT_ORDERS, k=options.rows)
                rounds[name].append(timed(server, body, [x.format(next(numbers)) for x in forms]))
    results = [
        {"way": name, "rows": options.rows}
        | {key: round(median(x[key] for x in warm), 2) for key in first}
        for name, (first, *warm) in rounds.items()
    ]
    print(json.dumps(results, indent=1))
    if options.record:
        record("tool_calls", "make bench-tools", results, gpu_name())


if __name__ == "__main__":
    main()
