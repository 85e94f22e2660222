"""The grammar around a conversation's answer: its reasoning, and calls that fit their schemas.

It is Lark for llguidance. A literal is spelled a character at a time, since llguidance's lexer
does not go back from a longer literal that has failed.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from megatron_ptune.data.replies.forms import (
    ID,
    MARK,
    NAME,
    CallForm,
    Envelope,
    Parameters,
    ReplyForm,
    Schema,
    first_tag,
)
from megatron_ptune.data.replies.schemas import alternatives, properties_of, required_of, resolved
from megatron_ptune.inference.engine.grammar_worker import JSON_LAYOUT
from megatron_ptune.utils.errors import UserError

_ANY, _SOME = "/(?s:.*)/", "/(?s:.+)/"
_ID = "/[A-Za-z0-9_-]{1,40}/"
_COLON, _COMMA = "/: ?/", "/, ?/"
_DEFINITIONS = ("$defs", "definitions")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_VALUES_OF_TYPES = {"boolean": (True, False), "null": (None,)}
_BARE_SLASH = re.compile(r"(?<!\\)((?:\\\\)*)/")


@dataclass(frozen=True)
class ToolChoice:
    """Which calls a reply may or must have."""

    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """The one function to call, once."""
    strict: frozenset[str] = frozenset()
    """The functions whose calls fit their schemas even where none is required."""
    parallel: bool = True

    @property
    def binds(self) -> bool:
        return self.mode == "required" or (self.mode == "auto" and bool(self.strict))


def reply_frame(form: ReplyForm, choice: ToolChoice, tail: str, *, has_answer: bool) -> str:
    """Returns the rules from `start`, or nothing if the grammar is an answer's alone.

    With `has_answer`, a reply that is no call is the rule `answer`, which the worker adds.
    """
    calls = form.calls if form.functions else None
    if not (has_answer and (calls or form.reasons != "never")) and not (calls and choice.binds):
        return ""
    rules = _Rules(form)
    ending = f"({rules.literal(tail)})?"
    replies = [f"{rules.literal(form.head)} answer"] if has_answer else []
    if calls is None:
        return rules.from_start(replies, is_free=False)
    after_opening = f"{_CallRules(rules, calls, choice).sequence(form)} {ending}"
    if choice.mode == "required" or has_answer:
        replies = [] if choice.mode == "required" else replies
        replies.append(f"/[ \\n]/? {rules.literal(calls.opening.lstrip())} {after_opening}")
        return rules.from_start(replies, is_free=False)
    text = rules.free_text(calls.trigger)
    opening = rules.up_to(calls.opening, text) if calls.trigger else "/[ \\n]{1,4}/?"
    return rules.from_start([f"{text}?", f"{opening} {after_opening}"], is_free=True)


class _Rules:
    """A grammar as it is built. Each method returns an expression for a rule's body."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._lines = form, list[str]()

    def from_start(self, replies: list[str], *, is_free: bool) -> str:
        """Returns the whole grammar. Free text has the gap after the reasoning in it."""
        (opening, closing, gap), reasons = self._form.reasoning, self._form.reasons
        reasoning = ""
        if reasons == "already":
            reasoning = self.up_to(closing)
        elif reasons == "maybe" and (MARK.search(opening + closing) or not is_free):
            reasoning = f"{self.literal(opening)} {self.up_to(closing)}"
        elif reasons == "maybe":  # one lexeme, or that of free text would outrun it
            reasoning = self.rule(f"{_quoted(opening)} {_ANY} {_quoted(closing)}", "[lazy]")
        if reasoning:
            gap = "" if is_free else f"({self.literal(gap)})?"
            reasoning = f"({reasoning} {gap}){'?' if reasons == 'maybe' else ''}"
        return "\n".join([f"start: {reasoning} ({' | '.join(replies)})", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        self._lines.append(f"r{len(self._lines)}{options}: {body}")
        return f"r{len(self._lines) - 1}"

    def terminal(self, body: str) -> str:
        self._lines.append(f"T{len(self._lines)}: {body}")
        return f"T{len(self._lines) - 1}"

    def literal(self, marked: str) -> str:
        marks = self._form.marks
        return " ".join(f"<[{marks[x].id}]>" if x in marks else _quoted(x) for x in marked) or '""'

    def up_to(self, marked: str, text: str = _SOME, *, may_be_empty: bool = True) -> str:
        """Any `text`, which ends at the literal's first tag, and then the literal."""
        tag, text = first_tag(marked), text + "?" * may_be_empty
        if MARK.fullmatch(tag):
            return f"{text} {self.literal(marked.lstrip())}"
        rest = marked.lstrip().removeprefix(tag)
        return f"{self.rule(f'{text} {_quoted(tag)}', '[lazy]')} {self.literal(rest)}"

    def free_text(self, trigger: str) -> str:
        """Text that opens neither reasoning nor, where calls have no trigger, a call."""
        opening = self._form.reasoning.opening
        starts = [] if trigger else [r"/\s*\{/"]
        starts += [_quoted(opening)] if self._form.reasons == "maybe" else []
        barred = [f" & ~({start} {_ANY})" for start in starts if not MARK.search(start)]
        return self.terminal(_SOME + "".join(barred))

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': JSON_LAYOUT})}")


class _CallRules:
    """The rules of a reply's calls."""

    def __init__(self, rules: _Rules, form: CallForm, choice: ToolChoice) -> None:
        self._rules, self._form, self._choice = rules, form, choice

    def sequence(self, reply: ReplyForm) -> str:
        """The calls after their opening, and the closing."""
        rules, form, choice = self._rules, self._form, self._choice
        bound = reply.functions.keys() if choice.mode == "required" else choice.strict
        names = [choice.name] if choice.name else list(reply.functions)
        calls = (self._call(x, reply.functions[x] if x in bound else None) for x in names)
        call = rules.rule(" | ".join(calls))
        if form.between is None or choice.name or not choice.parallel:
            return f"{call} {rules.literal(form.closing)}"
        return f"{call} ({rules.literal(form.between)} {call})* {rules.literal(form.closing)}"

    def _call(self, name: str, schema: Schema | None) -> str:
        """A call of one function. Without a schema, it may have any arguments."""
        rules, form = self._rules, self._form.arguments
        *pieces, last = re.split(f"([{NAME}{ID}])", self._form.header)
        header = [
            f"({rules.literal(lead)} {_ID})?" if slot == ID else rules.literal(lead + name)
            for lead, slot in zip(pieces[::2], pieces[1::2], strict=True)
        ]
        if isinstance(form, Parameters):
            arguments = self._parameters(form, name, schema)
        else:
            arguments = rules.json({"type": "object"} if schema is None else _closed(schema))
        if isinstance(form, Envelope):
            arguments = _in_envelope(form, name, arguments)
        return " ".join([*header, rules.literal(last), arguments])

    def _parameters(self, form: Parameters, name: str, schema: Schema | None) -> str:
        rules, separator = self._rules, self._rules.literal(form.separator)
        if schema is None or (schema.get("additionalProperties") and not properties_of(schema)):
            arounds = dict.fromkeys([form.around_text, form.around_other])
            any_value = " | ".join(f"{rules.literal(x)} {rules.up_to(y)}" for x, y in arounds)
            one = rules.rule(f"{rules.literal(form.before_key)} /\\w+/ ({any_value})")
            return f"({one} ({separator} {one})*)?"
        if any(key in resolved(schema, schema) for key in _COMBINATIONS):
            raise UserError(
                f"tools cannot be used: this chat template writes arguments one by one, and the "
                f"parameters of {name!r} combine several schemas. Give one list of properties."
            )
        # From the last on: the parameters that are left, before any has been written and after.
        at_first, later, required = '""', '""', required_of(schema)
        for key, own in reversed(properties_of(schema).items()):
            values = (self._value(form, x, schema) for x in _simplest(alternatives(own, schema)))
            one = rules.rule(f"{rules.literal(form.before_key + key)} ({' | '.join(values)})")
            if key in required:
                at_first, later = f"{one} {later}", rules.rule(f"{separator} {one} {later}")
            else:
                at_first = rules.rule(f"{one} {later} | {at_first}")
                later = rules.rule(f"({separator} {one})? {later}")
        return at_first

    def _value(self, form: Parameters, schema: Schema, root: Schema) -> str:
        """A parameter from the end of its key on."""
        rules, (before, after) = self._rules, form.around_text
        if listed := _listed(schema):
            return " | ".join(rules.literal(x) for value in listed for x in _spellings(form, value))
        if not _is_text(schema):
            before, after = map(rules.literal, form.around_other)
            definitions = {key: root[key] for key in _DEFINITIONS if key in root}
            return f"{before} {rules.json({**schema, **definitions})} {after}"
        if not (limits := _limits(schema)):
            return f"{rules.literal(before)} {rules.up_to(after)}"
        gap = _quoted(after[: -len(after.lstrip())])
        text = rules.terminal(f"({' & '.join(limits)}) {gap}")
        return f"{rules.literal(before)} {rules.up_to(after, text, may_be_empty=False)}"


def _closed(schema: Schema) -> Schema:
    """Returns a schema that has no arguments but its listed ones, unless it says otherwise."""
    schema = {key: x for key, x in schema.items() if x is not None or key in ("const", "default")}
    is_combined = any(key in schema for key in ("$ref", *_COMBINATIONS))
    if is_combined or properties_of(schema) != properties_of({**schema, "required": []}):
        return {"type": "object", **schema}
    return {"type": "object", "additionalProperties": False, **schema}


def _in_envelope(keys: Envelope, name: str, arguments: str) -> str:
    def member(key: str, value: str) -> str:
        return f"{_quoted(_quoted(key))} {_COLON} {value}"

    members = [member(keys.name, _quoted(_quoted(name))), member(keys.arguments, arguments)]
    quoted_id = f'/"{_ID.strip("/")}"/'
    id_ = "" if keys.id is None else f"({_COMMA} {member(keys.id, quoted_id)})?"
    return f'"{{" {members[0]} {_COMMA} {members[1]} {id_} "}}"'


def _simplest(schemas: list[Schema]) -> list[Schema]:
    """Any text can spell the other values too, and the lexer would never leave it for them."""
    texts = [x for x in schemas if _is_text(x) and not _listed(x) and not _limits(x)]
    return texts[:1] or schemas


def _is_text(schema: Schema) -> bool:
    return schema.get("type") == "string" or not schema.keys() - {"description", "title", "default"}


def _listed(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return list(schema.get("enum") or _VALUES_OF_TYPES.get(str(schema.get("type")), ()))


def _spellings(form: Parameters, value: Any) -> list[str]:
    """Many templates leave a switch to Jinja, which spells it as Python does."""
    if isinstance(value, str):
        return [value.join(form.around_text)]
    in_python = [repr(value)] if isinstance(value, bool | None) else []
    return [x.join(form.around_other) for x in (json.dumps(value, ensure_ascii=False), *in_python)]


def _limits(schema: Schema) -> list[str]:
    """Returns the regular expressions that a text must match."""
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if pattern := str(schema.get("pattern", "")):
        start = "" if pattern.startswith("^") else "(?s:.*)"
        end = "" if pattern.endswith("$") else "(?s:.*)"
        inner = _BARE_SLASH.sub(r"\1\\/", pattern.removeprefix("^").removesuffix("$"))
        inner = inner.replace("\n", "\\n").replace("\\d", "[0-9]")
        limits.append(f"/{start}(?:{inner}){end}/")
    return limits


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
