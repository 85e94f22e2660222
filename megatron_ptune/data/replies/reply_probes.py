"""Finding the form of a chat template's replies, by having it write some."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal

from megatron_ptune.data.replies.call_probes import FUNCTION, call_form
from megatron_ptune.data.replies.forms import (
    FIRST_MARK,
    MARK,
    ReasoningForm,
    ReplyForm,
    SpecialToken,
)
from megatron_ptune.data.replies.reading import Reply, read_reply
from megatron_ptune.data.replies.schemas import functions_of
from megatron_ptune.data.tokenization.chat_turns import REPLY
from megatron_ptune.data.tokenization.chat_writer import ChatWriter
from megatron_ptune.data.tokenization.jinja_client import TemplateError
from megatron_ptune.data.tokenization.reasoning import CLOSING, OPENING, thought_of
from megatron_ptune.data.tokenization.template_forms import (
    QUESTION,
    STAND_IN,
    Message,
    Options,
    as_openais,
    stand_in_function,
)
from megatron_ptune.data.tokenization.tokenizer import Tokenizer

_THOUGHT = "thought8c41"
_PROMPT_END = 400


class ReplyForms:
    """The forms of one template's replies. Its methods raise TemplateError."""

    def __init__(self, writer: ChatWriter, tokenizer: Tokenizer) -> None:
        self._writer, self._tokenizer = writer, tokenizer
        self._marks: dict[str, SpecialToken] = {}

    def after(self, prompt: str, options: Options) -> ReplyForm:
        """Returns the form of the reply to a prompt that was rendered with these options."""
        form, ending = self._form, self._marked(prompt[-_PROMPT_END:]).rstrip()
        reasons: Literal["never", "maybe", "already"] = form.reasons
        if ending.endswith((form.reasoning.opening, form.reasoning.closing)):
            reasons = "never" if ending.endswith(form.reasoning.closing) else "already"
        functions = functions_of(options.get("tools"))
        calls = form.calls if form.calls and (functions or form.calls.is_unmistakable) else None
        return replace(form, reasons=reasons, functions=functions, calls=calls)

    @property
    def reads_calls(self) -> bool:
        return not self._form.keeps_calls_as_text

    def expected(self, messages: Sequence[Message], options: Options) -> Reply:
        """Returns the last turn's text and calls, as they would be read if the model wrote them."""
        form, turn = self.after("", options), messages[-1]
        # A row may call a function that it does not define.
        names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        functions = {**{name: {} for name in names}, **form.functions}
        form = replace(form, functions=functions, reasons="never")
        turn = turn | {"content": thought_of(turn).answer} if CLOSING in turn["content"] else turn
        text = self._answer([*messages[:-1], turn], options, form.reasoning)
        reply = read_reply(text, form, is_whole=True)
        return reply._replace(text=reply.text.strip().removeprefix(form.head).lstrip())

    @cached_property
    def _form(self) -> ReplyForm:
        reasoning = self._own_reasoning()
        is_known = reasoning is not None or self._writer.omissions.knows_reasoning
        reasoning = reasoning or self._usual_reasoning()
        form = ReplyForm(marks=self._marks, reasoning=reasoning, calls=None)
        tools = {"tools": [as_openais(stand_in_function(FUNCTION))]}

        def write(calls: Sequence[Message]) -> str:
            turn = {"role": "assistant", "content": "", "tool_calls": list(calls)}
            return self._answer([QUESTION, turn], tools, reasoning, with_new_marks=True)

        head = self._marked(self._writer.head).rpartition(reasoning.closing)[2]
        calls = call_form(write, form)
        return replace(
            form,
            calls=calls,
            keeps_calls_as_text=calls is None,
            head=MARK.sub("", head).strip(),
            reasons="maybe" if is_known else "never",
        )

    def _own_reasoning(self) -> ReasoningForm | None:
        """Returns the tags that the template writes around a turn's reasoning, if it does."""
        with suppress(TemplateError, ValueError):
            plain, _ = self._after_question(REPLY).split(STAND_IN)
            reasoned, _ = self._after_question(REPLY | {"reasoning_content": _THOUGHT}).split(
                STAND_IN
            )
            lead, between = reasoned.split(_THOUGHT)
            gap = between[len(between.rstrip()) :]
            if self._tokenizer.trust(CLOSING) in between:
                return self._usual_reasoning()._replace(gap=gap)
            tags = lead.removeprefix(plain).strip(), between.strip()
            has_end = self._writer.renderer.end_tokens & {*self._tokenizer.special_in(between)}
            if lead.startswith(plain) and all(tags) and not has_end:
                opening, closing = (self._marked(tag, with_new_marks=True) for tag in tags)
                return ReasoningForm(opening, closing, gap)
        return None

    def _usual_reasoning(self) -> ReasoningForm:
        tags = map(self._tokenizer.trust, (OPENING, CLOSING))
        opening, closing = (self._marked(tag, with_new_marks=True) for tag in tags)
        return ReasoningForm(opening, closing, "\n\n")

    def _after_question(self, turn: Message) -> str:
        renderer = self._writer.renderer
        return renderer.text(renderer.chat([QUESTION, turn], {})).rpartition(QUESTION["content"])[2]

    def _answer(
        self,
        messages: Sequence[Message],
        options: Options,
        reasoning: ReasoningForm,
        *,
        with_new_marks: bool = False,
    ) -> str:
        """Returns the last turn as it is rendered, without its reasoning, its tail and its end."""
        text = self._marked(self._writer.rendered_reply(messages, options), with_new_marks)
        _, has_reasoning, answer = text.partition(reasoning.closing)
        tail = self._tokenizer.without_special(self._writer.tail)
        return (answer.lstrip() if has_reasoning else text).removesuffix(tail)

    def _marked(self, trusted: str, with_new_marks: bool = False) -> str:
        """Returns a text without the special tokens that have no mark. An end token gets none."""
        tokenizer, marks = self._tokenizer, self._marks
        for id_ in tokenizer.special_in(trusted) if with_new_marks else ():
            token = SpecialToken(id_, tokenizer.untrust(tokenizer.alias(id_)))
            if token not in marks.values() and id_ not in self._writer.renderer.end_tokens:
                marks[chr(FIRST_MARK + len(marks))] = token
        for mark, token in marks.items():
            trusted = trusted.replace(tokenizer.alias(token.id), mark)
        return tokenizer.without_special(trusted)
