"""Where a task finds a row's conversation, and what a conversation that is too long can lose."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.specs.template_syntax import Field, Text, field_names, present_parts
from megatron_ptune.data.answers import gives_answer, read_answers
from megatron_ptune.data.conversations import (
    answered_calls,
    is_turn,
    is_turn_list,
    read_options,
    read_turns,
    turn_of_calls,
)
from megatron_ptune.data.long_texts import overflow_at
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import BadRowError, Record
from megatron_ptune.data.tokenization.chat_template import takes_rows_as_given
from megatron_ptune.data.tokenization.template_forms import GIVEN, Message
from megatron_ptune.data.tokenization.tokenizer import Tokenizer

PROMPT = "prompt"
"""TRL's name for a row's input, which may stand for any `messages_field`."""

_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class Conversation:
    """A row's messages, and the options that its template is given, such as tools."""

    messages: list[Message]
    options: dict[str, Any]

    @property
    def learned_turns(self) -> list[int]:
        """The turns to learn: the assistant's, but for an opening greeting and `weight: 0`."""
        return [
            number
            for number, turn in enumerate(self.messages)
            if number > self.first_turn and turn["role"] == "assistant" and turn.get("weight") != 0
        ]

    @property
    def marked_turns(self) -> list[int]:
        """The assistant's turns that are not to be learned."""
        turns = enumerate(self.messages)
        return [n for n, turn in turns if turn["role"] == "assistant" and turn.get("weight") == 0]

    @property
    def first_turn(self) -> int:
        """The number of the first turn after the system's."""
        roles = (turn["role"] for turn in self.messages)
        return len(list(takewhile(_INSTRUCTIONS.__contains__, roles)))

    def as_fields(self, messages_field: str) -> dict[str, Any]:
        options = {"chat_template_kwargs": self.options} if self.options else {}
        return {messages_field: self.messages, **options}

    def with_instructions(self, text: str) -> "Conversation":
        """Returns the conversation with `text` at the start of the system's turn."""
        if not self.first_turn:
            return replace(self, messages=[{"role": "system", "content": text}, *self.messages])
        first, *others = self.messages
        joined = first | {"content": f"{text}\n\n{first['content']}"}
        joined.pop(GIVEN, None)
        return replace(self, messages=[joined, *others])

    def learning(self, turns: Collection[int]) -> "Conversation":
        """Returns the conversation up to the last of these turns, with no other to learn."""
        messages = [
            turn | {"weight": 0} if turn["role"] == "assistant" and number not in turns else turn
            for number, turn in enumerate(self.messages[: max(turns) + 1])
        ]
        return replace(self, messages=messages)

    def keeping(self, first: int, opening: Sequence[int]) -> "Conversation":
        """Returns the conversation with the turns of `opening`, and all from `first` on."""
        kept = [self.messages[number] for number in opening] + self.messages[first:]
        return replace(self, messages=kept)


class ConversationSource:
    """The reader of a task's conversations, from its `messages_field` or its `user` text."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._as_given = takes_rows_as_given(template.chat_template or "")

    def question(self, record: Record) -> Conversation:
        """Returns the conversation without its answer."""
        conversation = self._given(record)
        messages = conversation.messages
        if messages[-1]["role"] == "assistant" and self._answer_field(record) is None:
            messages = messages[:-1]
        if len(messages) <= conversation.first_turn:
            raise BadRowError("has no turn to answer. Give it one of the user's.")
        return replace(conversation, messages=messages)

    def asked_turns(self, record: Record) -> list[Message]:
        """Returns the question's turns, without the keys that we add.

        Their hash chooses the held-out rows, so it must not vary with the template. A task that
        takes rows as given keeps its weights in it, so that its run resumes on the same rows.
        """
        ours = (GIVEN,) if self._as_given else (GIVEN, "weight")
        turns = self.question(record).messages
        return [{key: value for key, value in turn.items() if key not in ours} for turn in turns]

    def is_answered(self, record: Record) -> bool:
        has_field = gives_answer(record, self._answer_field(record), self._template)
        return has_field or self._given(record).messages[-1]["role"] == "assistant"

    def answered(self, record: Record) -> Conversation:
        """Returns the conversation up to the last turn to learn."""
        conversation, name = self._given(record), self._answer_field(record)
        if name is not None and conversation.messages[-1]["role"] == "assistant":
            raise BadRowError(
                f"its turns end with the assistant's, and {name!r} would be a second answer. End "
                "them with the user's turn, or leave the task's answer_field out."
            )
        if answers := self.answers(record):
            conversation.messages.append({"role": "assistant", "content": answers[0]})
        elif name is not None and (calls := self._calls(record, name)) is not None:
            conversation.messages.append(turn_of_calls(calls, name))
        elif name is not None:
            conversation.messages.extend(read_turns(record, name, "assistant"))
        if not (turns := conversation.learned_turns):
            raise BadRowError(
                "has no turn of the assistant's to learn. Add one, or remove the row."
            )
        last = conversation.messages[turns[-1]]
        if not (last["content"].strip() or "tool_calls" in last):
            raise BadRowError("the assistant's last turn is empty. Fill it in, or remove the row.")
        return replace(conversation, messages=conversation.messages[: turns[-1] + 1])

    def answers(self, record: Record) -> list[str]:
        """Returns the answers in an `answer_field` that holds no turns and no tool calls."""
        name = self._template.answer_field
        if name is None or self._calls(record, name) is not None:
            return []
        value = unfolded(record.value(name))
        is_one_turn = is_turn(value) and self._template.answer_format != "json"
        is_turns = self._template.messages_field and (is_one_turn or is_turn_list(value))
        return [] if is_turns else read_answers(record, self._template)

    def fields(self, record: Record) -> dict[str, Any]:
        """Returns the fields of a row that gives the same conversation."""
        if not self.is_answered(record):
            return self.question(record).as_fields(self._template.messages_field or "")
        return self.answered_fields(self.answered(record))

    def answered_fields(self, conversation: Conversation) -> dict[str, Any]:
        """Returns the fields of a row that gives this conversation, which ends with its answer."""
        template = self._template
        *history, reply = conversation.messages
        if template.answer_field is None:
            return conversation.as_fields(template.messages_field or "")
        question = replace(conversation, messages=history)
        return question.as_fields(template.messages_field or "") | {template.answer_field: [reply]}

    def shorter(
        self, record: Record, whole: Conversation, max_length: int
    ) -> list[Callable[[], Conversation]]:
        """Returns functions that make ever shorter versions of the conversation."""
        if self._template.messages_field is not None:
            return _without_oldest_turns(whole)
        name = self._template.truncate_field
        if name is None or not record.has(name):
            return []
        text = record.text(name)
        text = text[: overflow_at(text, max_length, self._tokenizer)]

        def cut_at(end: int) -> Conversation:
            turns = self._written(record, {name: text[:end]})
            return replace(whole, messages=turns + whole.messages[len(turns) :])

        ends = [0, *self._tokenizer.encode_with_ends(text)[1][:-1]]
        return [partial(cut_at, end) for end in reversed(ends)]

    def _calls(self, record: Record, name: str) -> list[Any] | None:
        template = self._template
        if template.messages_field is None or template.answer_format != "text" or self._as_given:
            return None
        return answered_calls(record, name)

    def _given(self, record: Record) -> Conversation:
        name = self._template.messages_field
        if name is None:
            return Conversation(self._written(record, {}), {})
        is_renamed = record.has(PROMPT) and not record.has(name)
        messages = read_turns(record, PROMPT if is_renamed else name, "user")
        messages[:0] = self._instructions(record, messages[0])
        return Conversation(messages, read_options(record, as_given=self._as_given))

    def _instructions(self, record: Record, first: Message) -> list[Message]:
        """The turn that ShareGPT's `system` column gives, or else the task's own."""
        own = record.text("system") if record.has("system") else ""
        task_reads_it = "system" in field_names(self._template.parsed("system")) if own else False
        if first["role"] in _INSTRUCTIONS:
            if own.strip() not in first["content"] and not (self._as_given or task_reads_it):
                raise BadRowError("has a system turn, and another text in 'system'. Keep one.")
            return []
        if self._template.system is not None and (self._as_given or task_reads_it or not own):
            return self._written(record, {})
        return [{"role": "system", "content": own}] if own else []

    def _answer_field(self, record: Record) -> str | None:
        is_a_pair = self._template.messages_field == PROMPT and record.has("completion")
        return self._template.answer_field or ("completion" if is_a_pair else None)

    def _written(self, record: Record, texts: dict[str, str]) -> list[Message]:
        """The task's own turns. `texts` stand in for some of the row's fields."""
        turns = []
        for role in ("system", "user"):
            if getattr(self._template, role) is None:
                continue
            parts, content = present_parts(self._template.parsed(role), record.has), ""
            if any(map(record.is_attachment, field_names(parts))):
                raise BadRowError("has speech, which this chat template cannot be given.")
            for part in parts:
                if isinstance(part, Field):
                    content += texts[part.name] if part.name in texts else record.text(part.name)
                elif isinstance(part, Text):
                    content += part.text
            turns.append({"role": role, "content": content})
        return turns


def _without_oldest_turns(whole: Conversation) -> list[Callable[[], Conversation]]:
    """Whole exchanges go first, and then the rounds of tool calls that follow the last question."""
    roles = [turn["role"] for turn in whole.messages]
    instructions = range(whole.first_turn)
    questions = [number for number, role in enumerate(roles) if role == "user"]
    versions: list[Callable[[], Conversation]] = [
        partial(whole.keeping, first, instructions)
        for first in questions
        if first > len(instructions)
    ]
    for last in questions[-1:]:
        replies = [n for n in range(last + 2, len(roles)) if roles[n] == "assistant"]
        versions += [partial(whole.keeping, first, [*instructions, last]) for first in replies]
    return versions
