"""The task that suits a backbone and a file's rows, or a text that is to be distilled."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from megatron_ptune.config.specs.template import FIRST_MARKER
from megatron_ptune.config.specs.template_syntax import escape_braces, spell_field
from megatron_ptune.data.bad_answers import is_rejected_side
from megatron_ptune.data.conversation_source import PROMPT
from megatron_ptune.data.preference_rows import REJECTED_FIELD
from megatron_ptune.data.question_rows import REWARD_FUNCTION
from megatron_ptune.data.records import Record, plain_name
from megatron_ptune.training.auto.conversation_choice import (
    holds_calls,
    is_read_with_turns,
    turns_and_answer,
    unread_fields,
)
from megatron_ptune.training.auto.field_names import TEXTS, words_of
from megatron_ptune.training.auto.inputs import choose_inputs, named_inputs
from megatron_ptune.training.auto.preference_choice import (
    conversation_field,
    find_preferences,
    judging_fields,
)
from megatron_ptune.training.auto.survey import Column, Survey
from megatron_ptune.training.auto.targets import (
    find_target,
    label_names,
    named_targets,
    tagged_field,
)
from megatron_ptune.utils.errors import UserError, first_few

_SEVERAL_ANSWERS = ("answers", "answers.text", "references", "targets", "outputs")
_MOSTLY_FILLED = 0.9
_LABEL_LENGTH = 40
_FRACTION = re.compile(r"-?[0-9]*\.[0-9]*[1-9][0-9]*")

Settings = dict[str, Any]


@dataclass(frozen=True)
class ChosenTask:
    """The settings of a chosen task, and the columns that it leaves out."""

    settings: Settings
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Fields, each with the reason."""


@dataclass(frozen=True)
class TaskChooser:
    """The choice of a task for a survey's rows. Its errors follow the name of the data."""

    survey: Survey
    records: Callable[[], Iterable[Record]]
    features: Sequence[Mapping[str, Any]]
    """What `datasets` knows of each file's columns."""
    generates: bool
    chats: bool
    given_inputs: list[str] | None

    def choose(self, given: str | None) -> ChosenTask:
        """Returns the task that learns the rows' preferences, or else their answers."""
        keys = find_preferences(self.survey) if given is None and self.generates else None
        return self._preference(keys) if keys else self._supervised(given)

    def for_reward(self, given: str | None, reward: str) -> ChosenTask:
        """Returns the task for a reward: a metric needs answers, and a function does not."""
        if ":" not in reward or given is not None:
            chosen = self._supervised(given)
        else:
            inputs = self._named or self._inputs_beside_a_checker()
            chosen = replace(self, given_inputs=inputs)._unanswered()
            if self.chats and len(inputs) == 1 and {"system", "tools"} & {*self.survey.outermost}:
                chosen = ChosenTask({"messages_field": inputs[0]})
            is_chat = "messages_field" in chosen.settings
            read = {
                "taskname",
                *inputs,
                *filter(is_read_with_turns, self.survey.outermost * is_chat),
            }
            unread = (name for name in self.survey.outermost if name not in read)
            chosen = replace(chosen, left_out=dict.fromkeys(unread, "only the reward may see"))
        settings = chosen.settings | {"objective": "reward", REWARD_FUNCTION: reward}
        if ":" in reward:  # it may ask for more than a label
            settings.pop("choices", None)
        return replace(chosen, settings=settings)

    def _inputs_beside_a_checker(self) -> list[str]:
        """Returns the one field that is named as an input. Any other may hold the solution."""
        fields = [name for name in self.survey.outermost if plain_name(name) != "taskname"]
        if len(fields) == 1 or PROMPT in fields:
            return [PROMPT] if PROMPT in fields else fields
        inputs = self._turns[:1] or [x for x in fields if words_of(x) and words_of(x) <= TEXTS]
        if len(inputs) == 1:
            return inputs
        raise UserError(
            "which fields is the model to read? Name them with --inputs (in Python, inputs=), "
            f"leaving out those that only the reward may see: {first_few(fields, 20)}."
        )

    def answers_optional(self, given: str | None) -> ChosenTask:
        """Returns the task for an objective that writes the answers if the rows have none."""
        turns = self._turns
        has_target = len(self.survey.outermost) > 1 and named_targets(self.survey, self._named)
        if given is not None or has_target or len(turns) > 1 or (turns and not self.chats):
            return self._supervised(given)
        return self._unanswered()

    def _unanswered(self) -> ChosenTask:
        if turns := self._turns:
            left_out = unread_fields(self.survey, turns[0], None, self._named)
            return ChosenTask({"messages_field": turns[0]}, left_out)
        inputs, left_out = self._inputs(None)
        return ChosenTask(self._asking(inputs, "Answer:") | self._cut(inputs), left_out)

    def _supervised(self, given: str | None) -> ChosenTask:
        columns, named = self.survey.columns, self._named
        if self._turns:
            return self._conversation(given)
        is_retrieval = {"query", "pos_doc"} <= columns.keys() and not self.generates
        if is_retrieval and given is None and not named:
            return ChosenTask({"objective": "retrieval"})
        target = self._text_of(find_target(self.survey, given, named))
        if words := tagged_field(self.survey, target, named or self.survey.outermost):
            return self._tagging(words, target)
        if self.chats and holds_calls(self.survey, target):
            with_turns = set(filter(is_read_with_turns, self.survey.outermost))
            inputs, left_out = self._inputs(target, with_turns)
            if len(inputs) == 1:
                return ChosenTask({"messages_field": inputs[0], "answer_field": target}, left_out)
            raise UserError(
                f"{target!r} holds tool calls, and a conversation has one question. Join "
                f"{first_few(inputs)} in one field, or name one with --inputs (in Python, inputs=)."
            )
        inputs, left_out = self._inputs(target)
        task = self._writing(inputs, target) if self.generates else self._reading(inputs, target)
        return ChosenTask(task | self._answer(target, inputs) | self._cut(inputs), left_out)

    def _preference(self, keys: Settings) -> ChosenTask:
        survey, answer = self.survey, keys.get("answer_field")
        judging = judging_fields(survey, keys)
        if (name := conversation_field(survey, keys)) is not None:
            self._check_chats()
            read = name if name in survey.columns else answer or name
            unread = unread_fields(survey, read, answer, self._named)
            left_out = {x: why for x, why in unread.items() if x not in judging}
            return ChosenTask(keys | {"messages_field": name}, left_out)
        assert answer is not None
        if REJECTED_FIELD in keys and {*survey.outermost} <= {answer, *judging}:
            template = f"{FIRST_MARKER}{spell_field(PROMPT)} {spell_field(answer)}"
            # No row has that field, since both texts start with the input.
            return ChosenTask(keys | {"prompt_template": template, "main_fields": []})
        inputs, left_out = self._inputs(answer, judging)
        task = self._writing(inputs, answer, title="Answer") | self._cut(inputs)
        return ChosenTask(keys | task, left_out)

    def _check_chats(self) -> None:
        if not self.chats:
            raise UserError(
                "has conversations, but the backbone has no chat template. Name a chat model."
            )

    @cached_property
    def _named(self) -> list[str]:
        return [self.survey.find(name, "input") for name in self.given_inputs or ()]

    @cached_property
    def _turns(self) -> list[str]:
        """The fields that hold conversations, among those that may be read."""
        columns = self.survey.columns
        turns = [name for name in self._named or columns if columns[name].kind == "turns"]
        return [name for name in turns if not is_rejected_side(name, columns)]

    def _text_of(self, target: str) -> str:
        """Returns the path of the answers' text, where they come with offsets as SQuAD's do."""
        columns = self.survey.columns
        if f"{target}.text" in columns and columns[f"{target}.text"].kind == "list":
            return f"{target}.text"
        if {f"{target}.0.text", f"{target}.0.answer_start"} <= columns.keys():
            return f"{target}.0.text"
        return target

    def _inputs(
        self, target: str | None, aside: Set[str] = frozenset()
    ) -> tuple[list[str], dict[str, str]]:
        survey = self.survey
        if named := [name for name in self._named if name not in aside]:
            inputs, left_out = named_inputs(survey, target, named), dict[str, str]()
        else:
            inputs, left_out = choose_inputs(survey, target, aside)
        if not inputs:
            purpose = "to read" if target is None else f"to predict {target!r} from"
            raise UserError(
                f"has no field of text {purpose}. Each row should be an object or a line of a "
                "table, with a field for its input."
            )
        if self._is_optional(inputs[0]):  # a template must not start with a gap
            inputs.sort(key=self._is_optional)
        return inputs, left_out

    def _is_optional(self, name: str) -> bool:
        """Returns whether rows may lack a field. A few empty cells leave it required."""
        column, rows = self.survey.columns[name], self.survey.rows
        return column.given < rows or column.filled < _MOSTLY_FILLED * rows

    def _cut(self, inputs: list[str]) -> Settings:
        return {"truncate_field": max(inputs, key=lambda x: self.survey.columns[x].characters)}

    def _answer(self, target: str, inputs: list[str]) -> Settings:
        known = [names for x in self.features if (names := _class_names(x.get(target)))]
        if any(names != known[0] for names in known):
            raise UserError(
                f"the same numbers in {target!r} stand for different classes in different files. "
                "Save the labels as their names."
            )
        names = known[0] if known else label_names(self.survey, target, inputs, self.records)
        return {"answer_field": target} | ({"label_map": names} if names else {})

    def _conversation(self, given: str | None) -> ChosenTask:
        self._check_chats()
        name, target = turns_and_answer(self.survey, self._turns, given)
        task = {"messages_field": name} | ({} if target is None else self._answer(target, [name]))
        return ChosenTask(task, unread_fields(self.survey, name, target, self._named))

    def _tagging(self, words: str, target: str) -> ChosenTask:
        if self.generates:
            raise UserError(f"has a tag for each word of {words!r}. Name a backbone like BERT.")
        if len(self._named) > 1:
            raise UserError(f"has a tag for each word of {words!r}. Name that as the only input.")
        task = {
            "objective": "token-classification",
            "prompt_template": FIRST_MARKER + spell_field(words),
        }
        return ChosenTask(task | self._answer(target, [words]))

    def _asking(self, inputs: list[str], answer: str) -> Settings:
        is_bare = self.chats and len(inputs) == 1
        lines = [spell_field(x) if is_bare else f"{_title(x)}: {spell_field(x)}" for x in inputs]
        text = self._joined(inputs, lines, "\n")
        if self.chats:
            return {"user": text}
        return {"prompt_template": f"{FIRST_MARKER}{text}\n{answer}"}

    def _writing(self, inputs: list[str], target: str, title: str | None = None) -> Settings:
        column = self.survey.columns[target]
        task = self._asking(inputs, f"{title or _title(target)}: {spell_field(target)}")
        first = self.survey.columns.get(f"{target}.0")
        # A list of calls or of other objects is one answer, all of which is to be given.
        lists_texts = column.kind == "list" and (first is None or first.kind == "text")
        if lists_texts and plain_name(target) in _SEVERAL_ANSWERS:
            task["answer_format"] = "any_of"
            if first is not None and first.filled < self.survey.rows:
                task["empty_answer"] = "unanswerable"
        elif column.kind != "text":
            task["answer_format"] = "json"
        elif column.has_labels:
            task["choices"] = "auto"
        return task

    def _reading(self, inputs: list[str], target: str) -> Settings:
        column = self.survey.columns[target]
        has_several = column.kind == "list" or _has_joined_labels(column)
        is_long = column.characters > _LABEL_LENGTH * column.filled and not column.has_labels
        is_measured = any(map(_FRACTION.fullmatch, column.values))
        if not has_several and (column.kind == "object" or is_long or is_measured):
            raise UserError(
                f"{target!r} holds no labels, and the backbone cannot write text. Name a backbone "
                "that can, or another --target."
            )
        text = self._joined(inputs, list(map(spell_field, inputs)), " [SEP] ")
        objective = "multi-label-classification" if has_several else "classification"
        return {"objective": objective, "prompt_template": FIRST_MARKER + text}

    def _joined(self, inputs: list[str], texts: list[str], separator: str) -> str:
        """Returns the texts as one template, in which those of optional fields are optional."""
        parts = []
        for number, (name, text) in enumerate(zip(inputs, texts, strict=True)):
            text = separator + text if number else text
            is_optional = self._is_optional(name) and len(inputs) > 1
            parts.append(f"{{?{text}?}}" if is_optional else text)
        return "".join(parts)


def _has_joined_labels(column: Column) -> bool:
    """Returns whether some cell is several of the other cells' labels, joined by commas."""
    joined = [x.split(",") for x in column.values if "," in x]
    return any(all(part.strip() in column.values for part in parts) for parts in joined)


def _title(name: str) -> str:
    words = name.replace("_", " ").replace(".", " ")
    return escape_braces(words[:1].upper() + words[1:])


def _class_names(feature: Any) -> dict[str, str]:
    """Returns the names in a ClassLabel, or in a list of them, by their numbers."""
    while isinstance(feature, dict) and "feature" in feature:
        feature = feature["feature"]
    names = feature.get("names", []) if isinstance(feature, dict) else []
    return {str(number): name for number, name in enumerate(names)}
