"""Parting a reply into its reasoning, its text and its tool calls, whole or as it is written."""

from typing import NamedTuple, TypeVar

from megatron_ptune.data.replies.calls import CallText, begun_calls, read_calls
from megatron_ptune.data.replies.forms import MARK, Parameters, ReplyForm
from megatron_ptune.data.tokenization.template_forms import Message
from megatron_ptune.utils.prefixes import start_of_any

_Call = TypeVar("_Call")


class Reply(NamedTuple):
    """The parts of a reply."""

    text: str
    reasoning: str = ""
    calls: tuple[Message, ...] = ()
    has_invalid_call: bool = False
    """Whether the text has something that opens as a call does."""
    text_start: int = 0
    """How many characters the model wrote before the text."""
    call_texts: tuple[CallText, ...] = ()
    """What can be streamed of its calls. That includes a bound one which is cut off."""


def read_reply(marked: str, form: ReplyForm, *, is_whole: bool) -> Reply:
    """Returns the parts of a marked reply.

    Of one that is not whole, it returns the reasoning and the text that the rest cannot change.
    A call that no grammar binds waits for its end, since an invalid one is text.
    """
    reasoning, rest = _after_reasoning(marked, form, is_whole)
    if form.keeps_calls_as_text:
        reply = Reply(form.spelled(rest))
    else:
        reply = _with_calls(rest, form) if is_whole else Reply(_unmarked(_before_calls(rest, form)))
    if form.calls is not None and not form.keeps_calls_as_text:
        reply = reply._replace(call_texts=_kept(_call_texts(rest, form, reply, is_whole), form))
    skipped = len(_unmarked(marked[: len(marked) - len(rest)]))
    return reply._replace(reasoning=_unmarked(reasoning).strip(), text_start=skipped)


def _after_reasoning(text: str, form: ReplyForm, is_whole: bool) -> tuple[str, str]:
    (opening, closing, _), stripped = form.reasoning, text.lstrip()
    if not is_whole and opening.startswith(stripped):
        return "", ""
    if form.reasons != "already" and not stripped.startswith(opening):
        return "", text
    reasoning, is_closed, rest = stripped.removeprefix(opening).partition(closing)
    if not (is_closed or is_whole):
        reasoning = reasoning[: start_of_any(reasoning, [closing])]
    return reasoning, rest.lstrip()


def _before_calls(text: str, form: ReplyForm) -> str:
    if form.calls is None:
        return text
    if trigger := form.calls.trigger:
        return text[: text.index(trigger) if trigger in text else start_of_any(text, [trigger])]
    return "" if text.lstrip()[:1] in ("", "{") else text


def _with_calls(text: str, form: ReplyForm) -> Reply:
    if form.calls is None:
        return Reply(_unmarked(text))
    trigger = form.calls.trigger
    if not trigger:
        calls, end = read_calls(text, 0, form)
        if calls and not text[end:].strip():
            return Reply("", calls=_kept(calls, form))
        return Reply(_unmarked(text), has_invalid_call=text.lstrip().startswith("{"))
    before, _, _ = text.partition(trigger)
    calls, rest, place = [], "", len(before)
    while (start := text.find(trigger, place)) >= 0:
        found, end = read_calls(text, start, form)
        end = max(end, start + len(trigger))
        calls, rest, place = calls + found, rest + text[place : start if found else end], end
    rest += text[place:]
    # With its special tokens, or a call's name and id would run together.
    left = form.spelled(rest) if trigger in rest else _unmarked(rest)
    return Reply(_unmarked(before) + left, "", _kept(calls, form), trigger in rest)


def _call_texts(text: str, form: ReplyForm, reply: Reply, is_whole: bool) -> list[CallText]:
    assert form.calls is not None
    trigger = form.calls.trigger
    if form.binds_calls and trigger in text:
        return begun_calls(
            text.rstrip("\N{REPLACEMENT CHARACTER}"), text.index(trigger), form, is_whole=is_whole
        )
    calls = list(reply.calls)
    has_clear_end = form.calls.closing.strip() or not isinstance(form.calls.arguments, Parameters)
    # Without a trigger, any later text would make the call a part of it.
    if not is_whole and trigger and trigger in text and has_clear_end:
        calls, _ = read_calls(text, text.index(trigger), form)
    return list(map(CallText.of, calls))


def _kept(calls: list[_Call], form: ReplyForm) -> tuple[_Call, ...]:
    return tuple(calls[:1] if form.has_one_call else calls)


def _unmarked(text: str) -> str:
    return MARK.sub("", text)
