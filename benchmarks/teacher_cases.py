"""The texts that are distilled: a few-shot prompt, and a document."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.score_cells import CHAT_MODEL
from megatron_ptune.config.specs.template_syntax import escape_braces

_SHOTS_PER_LABEL, _VIRTUAL_TOKENS, _STEPS, _PASSAGES = 4, 40, 300, 5
_QUESTION = "Text: {text}\nLabel:"

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    return [{key: x for key, x in row.items() if key != "taskname"} for row in rows]


def without_labels(rows: list[Row]) -> list[Row]:
    return [{"text": row["text"]} for row in rows]


def _config(task: Row, folder: Path, *, deep: bool) -> Row:
    return {
        "trainer": {"precision": 32},
        "exp_manager": {"explicit_log_dir": str(folder), "report_rows": 0},
        "model": {
            "language_model_path": CHAT_MODEL,
            "virtual_prompt_style": "deep-prompt-tuning" if deep else "prompt-tuning",
            "task_templates": [{"taskname": "distilled", "objective": "distillation", **task}],
            "data": {"index_mapping_dir": str(folder.with_name("cache"))},
        },
    }


@dataclass(frozen=True)
class FewShot:
    """Each label's first rows are the shots. The others train, without their labels."""

    text: str
    training: list[Row]
    test: list[Row]

    @staticmethod
    def of(data: Path, scored_on: str = "test") -> "FewShot":
        rows, by_label = read_rows(data / "training.jsonl"), defaultdict(list)
        for number, row in enumerate(rows):
            by_label[row["label"]].append(number)
        shots = sorted(chain.from_iterable(x[:_SHOTS_PER_LABEL] for x in by_label.values()))
        text = "".join(f"{_QUESTION.format(**rows[n])} {rows[n]['label']}\n" for n in shots)
        others = [row for number, row in enumerate(rows) if number not in shots]
        return FewShot(text, without_labels(others), read_rows(data / f"{scored_on}.jsonl"))

    def question(self, row: Row) -> str:
        return _QUESTION.format(**row)

    def config(self, folder: Path, *, deep: bool) -> Row:
        task = {
            "teacher_prompt": self.text,
            "prompt_template": f"<|VIRTUAL_PROMPT_0|>{_QUESTION} {{label}}\n",
            "answer_field": "label",
            "total_virtual_tokens": _VIRTUAL_TOKENS,
            "train_ds": self.training,
        }
        config = _config(task, folder, deep=deep)
        config["trainer"]["max_steps"] = _STEPS
        return config


@dataclass(frozen=True)
class Passages:
    """The first of squad's, with all questions about them. None of those is trained on."""

    text: str
    questions: list[Row]

    @staticmethod
    def of(data: Path) -> "Passages":
        by_passage = defaultdict(list)
        for row in chain.from_iterable(map(read_rows, sorted(data.glob("*.jsonl")))):
            by_passage[row.pop("context")].append(row)
        chosen = list(by_passage)[:_PASSAGES]
        return Passages("\n\n".join(chosen), [row for text in chosen for row in by_passage[text]])

    def config(self, folder: Path) -> Row:
        task = {
            "teacher_prompt": self.text,
            "prompt_template": self.template(),
            "answer_field": "answer",
        }
        return _config(task, folder, deep=True)

    def template(self, context: str = "") -> str:
        """Its answers are as short as the real ones, which a chat's would not be."""
        question = "\n\nQuestion: {question}\nAnswer: {answer}\n"
        return f"<|VIRTUAL_PROMPT_0|>{escape_braces(context)}{question}"
