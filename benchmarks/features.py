"""Our other features beside their peers: as a command, from Python, and served."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path

import torch
from ctranslate2.converters import TransformersConverter
from transformers import AutoModelForCausalLM, AutoTokenizer

import megatron_ptune
from benchmarks import feature_peers
from benchmarks.cases import GPT2, T5, print_row
from benchmarks.load import ask_in_turn, serving
from benchmarks.markdown import Json
from benchmarks.recording import record, recorded_cases

_BERT, _WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
_LARGE = "HuggingFaceTB/SmolLM2-1.7B"
_CLIENTS = 32
_BERT_TASKS: dict[str, Json] = {
    "classification": {"answer_field": "label", "truncate_field": "text"},
    "multi-label-classification": {"answer_field": "label", "truncate_field": "text"},
    "token-classification": {"answer_field": "tags"},
    "retrieval": {"prompt_template": "{query}"},
}


@dataclass(frozen=True)
class Bench:
    """The user's data, and a folder for what is made from it."""

    data: Path
    scratch: Path

    def rows(self, name: str, count: int, **fields: str) -> list[Json]:
        """Returns rows of a data set's file, with some fields under other names."""
        with (self.data / name).open(encoding="utf-8") as file:
            rows = list(map(json.loads, islice(file, count)))
        return [{new: row[old] for new, old in fields.items()} for row in rows]

    def file(self, rows: Sequence[Json]) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.scratch), "rows.jsonl")
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
        return path

    def config(self, backbone: str, task: Json, rows: Sequence[Json]) -> Path:
        """Returns the file of an adapter's config, whose run has a new folder."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        model: Json = {
            "language_model_path": backbone,
            "virtual_prompt_style": "no-prompts",
            "lora": {},
            "task_templates": [{"taskname": "task", **task}],
            "data": {"train_ds": str(self.file(rows))},
        }
        run = {"explicit_log_dir": str(folder / "run"), "report_rows": 0}
        (folder / "config.yaml").write_text(json.dumps({"model": model, "exp_manager": run}))
        return folder / "config.yaml"

    def adapter(self, backbone: str, task: Json, rows: Sequence[Json], *overrides: str) -> Path:
        """Returns the archive of a few steps, since only time is measured."""
        config = self.config(backbone, task, rows)
        return megatron_ptune.train(config, ["trainer.max_steps=20", *overrides])

    def for_peft(self, archive: Path) -> str:
        _ptune("export", archive, "--format", "peft", "--output", archive.with_name("peft"))
        return str(archive.with_name("peft"))

    def command(self, ours: Sequence[object], peer: Sequence[str], rows: Sequence[Json]) -> float:
        """Returns the peer's time over ours, each as a whole process."""
        script = partial(_module, feature_peers.__name__, peer[0], self.file(rows), *peer[1:])
        return self.ratio(partial(_ptune, *ours), script)

    def ratio(self, ours: Callable[[], object], peer: Callable[[], object]) -> float:
        os.environ["PTUNE_CACHE"] = tempfile.mkdtemp(dir=self.scratch)  # it would keep embeddings
        return round(_seconds(peer) / _seconds(ours), 2)

    def answering(
        self, archive: Path, peer: Sequence[str], rows: Sequence[Json], *overrides: str
    ) -> Json:
        """Returns the ratios of answering rows, after one call on the first to warm up."""
        first, rows, output = rows[:1], rows[1:], self.scratch / "answers.jsonl"
        predict = ["predict", archive, self.file(rows), "--output", output, "--force", *overrides]
        ratios = {"command": self.command(predict, peer, rows)}
        os.environ["PTUNE_CACHE"] = tempfile.mkdtemp(dir=self.scratch)
        model, theirs = (
            megatron_ptune.load(archive, overrides),
            getattr(feature_peers, peer[0])(*peer[1:]),
        )
        _seconds(partial(theirs, first))
        model.predict(first, output, force=True)
        embeds = "embedding" in json.loads(output.read_text("utf-8"))
        seconds = _seconds(partial(theirs, rows))
        ratios["python"] = round(
            seconds / _seconds(partial(model.predict, rows, output, force=True)), 2
        )
        if "audio" in first[0]:  # the server reads no file for a client
            return ratios
        bodies = [{"model": "task", "fields": row} for row in (*first, *rows)]
        route = "completions"
        if embeds:
            route, bodies = (
                "embeddings",
                [{"model": "task", "input": x["text"]} for x in (*first, *rows)],
            )
        with serving(archive, *overrides) as server:
            asyncio.run(ask_in_turn(server, bodies[:1], 1, route))
            served = _seconds(lambda: asyncio.run(ask_in_turn(server, bodies[1:], _CLIENTS, route)))
        return ratios | {"server": round(seconds / served, 2)}


def bert(bench: Bench) -> Iterator[Json]:
    converted = TransformersConverter(_BERT).convert(str(bench.scratch / "bert"))
    short = bench.rows("banking77/test.jsonl", 1001, text="text", label="label")
    long = [
        x for x in bench.rows("squad/training.jsonl", 400, text="context") if len(x["text"]) < 900
    ]
    tags = [x | {"tags": ["B-word"] + ["O"] * (len(x["text"].split()) - 1)} for x in short]
    pairs = bench.rows("squad-retrieval/training.jsonl", 400, query="query", pos_doc="pos_doc")
    for objective, task in _BERT_TASKS.items():
        task = {"objective": objective, "prompt_template": "{text}", **task}
        archive = bench.adapter(_BERT, task, pairs if objective == "retrieval" else tags)
        for name, rows in {"1,000 short rows": short, "100 passages": long[:101]}.items():
            texts = [{"text": row["text"], "query": row["text"]} for row in rows]
            ratios = bench.answering(archive, ["encoder", _BERT, converted], texts)
            yield {"feature": f"BERT, {objective}", "input": name, "peer": "CTranslate2"} | ratios


def classifier(bench: Bench) -> Iterator[Json]:
    task = {"objective": "classification", "prompt_template": "{text}"}
    task |= _BERT_TASKS["classification"]
    short = bench.rows("banking77/training.jsonl", 3200, text="text", label="label")
    passages = bench.rows("squad/training.jsonl", 1000, text="context")
    long = [row | {"label": str(n % 4)} for n, row in enumerate(passages) if len(row["text"]) < 900]
    for name, rows in {"3,200 short rows": short, "320 passages": long[:320]}.items():
        settings = ["model.global_batch_size=32", f"trainer.max_steps={len(rows) // 32}"]
        settings += ["trainer.precision=32"]
        ours = ["train", "--config", bench.config(_BERT, task, rows), *settings]
        ratios = {"command": bench.command(ours, ["classifier_training", _BERT], rows)}
        ratios["python"] = bench.ratio(
            partial(megatron_ptune.train, bench.config(_BERT, task, rows), settings),
            partial(feature_peers.classifier_training(_BERT), rows),
        )
        yield {"feature": "BERT, training", "input": name, "peer": "PEFT"} | ratios
    archive = bench.adapter(_BERT, task, short)
    ours = ["export", archive, "--format", "onnx", "--output", bench.scratch / "onnx"]
    ratio = bench.command(ours, ["onnx_export", _BERT], short)
    yield {"feature": "Export, ONNX", "input": "MiniLM", "peer": "PyTorch", "command": ratio}


def speech(bench: Bench) -> Iterator[Json]:
    fields = {name: name for name in ("audio", "audio_type", "label")}
    rows = bench.rows("spoken-digits/test_manifest.jsonl", 33, **fields)
    shard = str(bench.data / "spoken-digits" / "test_0.tar")
    task = {"prompt_template": "{audio} Digit: {label}", "answer_field": "label"}
    overrides = ["model.virtual_prompt_style=deep-prompt-tuning", "model.lora=null"]
    archive = bench.adapter(T5, task, rows, f"model.data.train_audio_path={shard}", *overrides)
    for name, count in {"1 recording": 1, "32 recordings": 32}.items():
        peer, audio = ["speech", T5, _WHISPER, shard], f"model.data.test_audio_path={shard}"
        ratios = bench.answering(archive, peer, rows[: 1 + count], audio)
        yield {"feature": "Speech", "input": name, "peer": "transformers"} | ratios


def choices(bench: Bench) -> Iterator[Json]:
    rows = bench.rows("banking77/training.jsonl", 4000, text="text", label="label")
    labels = sorted({row["label"] for row in rows})
    words = sorted({word for label in labels for word in label.split()})
    many = [*labels, *(f"{word} {label}" for word, label in product(words, labels))][:2000]
    for listed, count in ((labels, 16), (many, 2)):
        task = {"prompt_template": "{text} Intent: {label}", "answer_field": "label"}
        archive = bench.adapter(GPT2, task | {"choices": listed}, rows, "trainer.max_steps=1")
        archive.with_name("labels").write_text("\n".join(listed), "utf-8")
        texts = [{"text": row["text"]} for row in rows[: 1 + count]]
        ratios = bench.answering(
            archive, ["choices", GPT2, str(archive.with_name("labels"))], texts
        )
        name = f"{count} rows, {len(listed):,} labels"
        yield {"feature": "Choices", "input": name, "peer": "transformers"} | ratios


def archives(bench: Bench) -> Iterator[Json]:
    rows = bench.rows("clinc-domain/test.jsonl", 300, text="text", label="label")
    task = {"prompt_template": "{text} Domain: {label}", "answer_field": "label"}
    both = [bench.adapter(GPT2, task, rows, f"model.seed={seed}") for seed in (1, 2)]
    adapters = list(map(bench.for_peft, both))
    for count in (10, 300):
        ours = ["compare", *both, bench.file(rows[:count])]
        ratio = bench.command(ours, ["compare", GPT2, *adapters], rows[:count])
        yield {"feature": "`compare`", "input": f"{count} rows", "peer": "PEFT", "command": ratio}
    ours = ["export", both[0], "--format", "hf", "--output", bench.scratch / "merged"]
    ratio = bench.command(ours, ["export", GPT2, adapters[0]], [])
    yield {"feature": "Export, merged", "input": "gpt2", "peer": "PEFT", "command": ratio}


def loading(bench: Bench) -> Iterator[Json]:
    folder, rows = str(bench.scratch / "sharded"), [{"text": "Once upon a time"}]
    AutoModelForCausalLM.from_pretrained(_LARGE).save_pretrained(folder, max_shard_size="500MB")
    AutoTokenizer.from_pretrained(_LARGE).save_pretrained(folder)

    def first_token() -> object:
        return megatron_ptune.load(backbone=folder).generate(rows[0]["text"], tokens_to_generate=1)

    ours = ["generate", "--backbone", folder, rows[0]["text"], "inference.tokens_to_generate=1"]
    ratios = {"command": bench.command(ours, ["load", folder], rows)}
    ratios["python"] = bench.ratio(first_token, partial(feature_peers.load(folder), rows))
    yield {"feature": "First token", "input": "1.7B in 7 shards", "peer": "transformers"} | ratios
    ours = ["generate", "--backbone", GPT2, rows[0]["text"], "inference.tokens_to_generate=1"]
    ratio = bench.command(ours, ["load", GPT2], rows)
    yield {"feature": "First token", "input": "gpt2", "peer": "transformers", "command": ratio}


@torch.no_grad()
def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _module(name: str, *arguments: object) -> None:
    command = [sys.executable, "-m", name, *map(str, arguments)]
    if (ended := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise SystemExit(ended.stderr)


_ptune = partial(_module, "megatron_ptune")
_PARTS = {part.__name__: part for part in (bert, classifier, speech, choices, archives, loading)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of all the data sets")
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            cases = []
            for case in _PARTS[name](Bench(options.data.absolute(), Path(scratch))):
                print_row(*case.values())
                cases.append(case | {"part": name})
            if options.record:
                earlier = recorded_cases("features")
                cases += [case for case in earlier if case["part"] != name]
                cases.sort(key=lambda case: list(_PARTS).index(case["part"]))
                record("features", "make bench-features DATA=FOLDER", cases)


if __name__ == "__main__":
    main()
