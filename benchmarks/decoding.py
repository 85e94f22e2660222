"""One answer at a time beside llama.cpp, with drafts and without, in float32 and in 8 bits."""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice, product
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import megatron_ptune
from benchmarks.cases import print_row
from benchmarks.llama_cpp_peer import llama_cpp, write_gguf
from benchmarks.markdown import Json
from benchmarks.recording import record
from benchmarks.score_cells import CHAT_MODEL

_TOKENS = 96
_REQUESTS = {
    "free": "Write a short story that answers this question: {question}",
    "copied": "Repeat this text word for word.\n\n{context}",
}
# Its default looks for 12 tokens, which short answers seldom have.
_THEIR_DRAFTS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3"]
_THEIR_DRAFTS += ["--spec-ngram-simple-size-m", "8"]


def compare(options: argparse.Namespace, scratch: Path, *, in_8_bits: bool) -> list[Json]:
    """Returns each side's tokens a second, over whole answers. They take turns on each row."""
    tokenizer = AutoTokenizer.from_pretrained(options.backbone)
    model = megatron_ptune.load(
        None, ["model.quantization=int8"] * in_8_bits, backbone=options.backbone
    )
    file = write_gguf(options.backbone, scratch, in_8_bits=in_8_bits)
    with (options.data / "squad" / "test.jsonl").open(encoding="utf-8") as lines:
        rows = list(map(json.loads, islice(lines, 1 + options.rows)))

    def ours(text: str, **drafts: Any) -> list[int]:
        return model.generate(text, tokens_to_generate=_TOKENS, **drafts)[0].tokens

    with ExitStack() as stack:
        plain, drafting = (stack.enter_context(llama_cpp(file, *x)) for x in ([], _THEIR_DRAFTS))
        sides: dict[str, Callable[[str], list[int]]] = {
            "ours": ours,
            "ours_plain": lambda text: ours(text, max_draft_tokens=0),
            "llama_cpp": lambda text: drafting.answer(tokenizer.encode(text), _TOKENS),
            "llama_cpp_plain": lambda text: plain.answer(tokenizer.encode(text), _TOKENS),
        }
        cases = []
        for kind, request in _REQUESTS.items():
            tokens, seconds = Counter[str](), dict.fromkeys(sides, 0.0)
            for (number, row), (name, answer) in product(enumerate(rows), sides.items()):
                turns = [{"role": "user", "content": request.format(**row)}]
                text = tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True
                )
                model.predictor.runner.forget(
                    None
                )  # or our second side would find the first's keys
                started = time.perf_counter()
                count = len(answer(text))
                if number:  # the first warms up
                    tokens[name] += count
                    seconds[name] += time.perf_counter() - started
            rates = {name: round(tokens[name] / seconds[name], 1) for name in sides}
            cases.append({"weights": "8 bits" if in_8_bits else "float32", "answers": kind} | rates)
            print_row(*cases[-1].values())
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds squad")
    parser.add_argument("--backbone", default=CHAT_MODEL, help="a Llama with a chat template")
    parser.add_argument("--rows", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    print_row("Weights", "Answers", "Ours", "Without drafts", "llama.cpp", "Without drafts")
    with tempfile.TemporaryDirectory() as scratch:
        cases = [x for y in (False, True) for x in compare(options, Path(scratch), in_8_bits=y)]
    if options.record:
        record("decoding", "make bench-decode DATA=FOLDER", cases)


if __name__ == "__main__":
    main()
