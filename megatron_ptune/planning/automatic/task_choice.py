"""The task that suits a file's rows and a backbone."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_ptune.data.conversations import read_turns
from megatron_ptune.data.records import BadRowError, Record, plain_name
from megatron_ptune.planning.automatic.row_shape import (
    find_inputs,
    find_target,
    find_twin,
    find_words,
)
from megatron_ptune.planning.automatic.survey import Survey
from megatron_ptune.specs.template import FIRST_MARKER
from megatron_ptune.specs.template_syntax import escape_braces, spell_field
from megatron_ptune.utils.errors import UserError

_SEVERAL_ANSWERS = ("answers", "answers.text", "references", "targets", "outputs")
_LABEL_LENGTH = 40

Settings = dict[str, Any]


@dataclass(frozen=True)
class TaskChooser:
    file: str
    survey: Survey
    records: Callable[[], Iterable[Record]]
    features: Mapping[str, Any]
    """What `datasets` knows of the columns."""
    generates: bool
    chats: bool

    def choose(self, target: str | None) -> Settings:
        columns = self.survey.columns
        turns = [name for name, column in columns.items() if column.kind == "turns"]
        if turns:
            return self._conversation(turns, target)
        if not self.generates and target is None and {"query", "pos_doc"} <= columns.keys():
            return {"objective": "retrieval"}
        target = find_target(self.survey, target, self.file)
        if f"{target}.text" in columns and columns[f"{target}.text"].kind == "list":
            target += ".text"  # as SQuAD has it
        twin, names = find_twin(self.survey, target, self.records)
        answer: Settings = {"answer_field": target}
        are_numbers = all(label.lstrip("-").isdigit() for label in names)
        if label_map := _class_names(self.features.get(target)) or (are_numbers and names):
            answer["label_map"] = label_map
        if not self.generates and (words := find_words(self.survey, target)):
            template = FIRST_MARKER + spell_field(words)
            return {"objective": "token-classification", "prompt_template": template, **answer}
        inputs = find_inputs(self.survey, target, twin)
        if not inputs:
            raise UserError(f"{self.file}: has no field of text to predict {target!r} from.")
        # Those that every row has come first, so that a template never starts with a gap.
        if columns[inputs[0]].filled < self.survey.rows:
            inputs.sort(key=lambda name: -columns[name].filled)
        task = self._writing(inputs, target) if self.generates else self._reading(inputs, target)
        return task | answer | {"truncate_field": max(inputs, key=lambda x: columns[x].characters)}

    def _conversation(self, turns: list[str], target: str | None) -> Settings:
        if not self.chats:
            raise UserError(
                f"{self.file}: its rows are conversations, but the backbone has no chat template. "
                "Name a chat model."
            )
        columns = self.survey.columns
        if target is not None:
            target = find_target(self.survey, target, self.file)
        elif "completion" in columns:
            target = "completion"
        if target is not None and "prompt" in columns and self._is_a_reply(target):
            return {"messages_field": "prompt", "answer_field": target}
        if target in turns:
            return {"messages_field": target}
        if len(turns) > 1 and "messages" not in turns:
            raise UserError(
                f"{self.file}: which conversation is to be learned? Name it with --target (in "
                f"Python, target=): {', '.join(turns)}."
            )
        task = {"messages_field": "messages" if "messages" in turns else turns[0]}
        return task | ({"answer_field": target} if target else {})

    def _is_a_reply(self, name: str) -> bool:
        """And no whole conversation, which would have the prompt in it."""
        with suppress(BadRowError):  # training names the row
            return (
                read_turns(self.survey.first_rows[0], name, "assistant")[0]["role"] == "assistant"
            )
        return True

    def _writing(self, inputs: list[str], target: str) -> Settings:
        column, task = self.survey.columns[target], Settings()
        is_bare = self.chats and len(inputs) == 1
        lines = [spell_field(x) if is_bare else f"{_title(x)}: {spell_field(x)}" for x in inputs]
        text = self._joined(inputs, lines, "\n")
        if self.chats:
            task["user"] = text
        else:
            task["prompt_template"] = (
                f"{FIRST_MARKER}{text}\n{_title(target)}: {spell_field(target)}"
            )
        if column.kind != "text":
            is_any_of = column.kind == "list" and plain_name(target) in _SEVERAL_ANSWERS
            task["answer_format"] = "any_of" if is_any_of else "json"
        elif column.has_labels:
            task["choices"] = "auto"
        return task

    def _reading(self, inputs: list[str], target: str) -> Settings:
        column = self.survey.columns[target]
        is_free_text = column.kind == "text" and column.characters > _LABEL_LENGTH * column.filled
        if column.kind == "object" or (is_free_text and not column.has_labels):
            raise UserError(
                f"{self.file}: {target!r} holds no labels, and the backbone cannot write text. "
                "Name a backbone that can, or another --target."
            )
        return {
            "objective": "multi-label-classification"
            if column.kind == "list"
            else "classification",
            "prompt_template": FIRST_MARKER
            + self._joined(inputs, list(map(spell_field, inputs)), " [SEP] "),
        }

    def _joined(self, inputs: list[str], texts: list[str], separator: str) -> str:
        """A field that some rows lack takes its text with it."""
        parts = []
        for number, (name, text) in enumerate(zip(inputs, texts, strict=True)):
            text = separator + text if number else text
            is_optional = self.survey.columns[name].filled < self.survey.rows and len(inputs) > 1
            parts.append(f"{{?{text}?}}" if is_optional else text)
        return "".join(parts)


def _title(name: str) -> str:
    words = name.replace("_", " ").replace(".", " ")
    return escape_braces(words[:1].upper() + words[1:])


def _class_names(feature: Any) -> dict[str, str]:
    """Of a ClassLabel, or of a list of them."""
    while isinstance(feature, dict) and "feature" in feature:
        feature = feature["feature"]
    names = feature.get("names", []) if isinstance(feature, dict) else []
    return {str(number): name for number, name in enumerate(names)}
