"""From a body to the engine's requests: the same that `predict` makes of the same row."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from itertools import filterfalse
from typing import Any, NoReturn

from megatron_ptune.config.specs.template_syntax import Field, Text, present_parts
from megatron_ptune.data.conversations import read_turns
from megatron_ptune.data.records import BadRowError, Record, TooLongError
from megatron_ptune.inference.engine.reply_grammar import ToolChoice
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.server.api_errors import ApiError, from_ptune_error, refusal, too_long
from megatron_ptune.server.catalog import Model
from megatron_ptune.server.decoding_options import options_of, sequences_for
from megatron_ptune.server.openai_requests import ChatBody, CompletionBody, EmbeddingBody
from megatron_ptune.server.tool_choice import check_calls_can_be_read, template_fields, tool_choice
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError

_PLAIN_TOKENS = 16  # OpenAI's default for a completion
_MAX_CHARACTERS_PER_TOKEN = 100


def completion_requests(model: Model, body: CompletionBody) -> Iterator[Request]:
    """Yields the engine's requests for a body of /v1/completions: `n` for each prompt."""
    with _as_the_fault_of("prompt"):
        _check_answers_in_text(model)
        builder = model.builder.with_options(options_of(body))
        for prompt in body.prompts:
            _check_size(model, builder, "prompt", [prompt, body.fields])
            if model.is_backbone:
                request = _plain_request(builder, prompt, body.fields)
            elif isinstance(prompt, str):
                row = _row(builder, "prompt", prompt, body.fields)
                request = builder.for_row(row, tools=ToolChoice("none"))  # a completion is all text
            else:
                raise refusal("prompt", "token ids are for the bare backbone. Give a task text.")
            yield from sequences_for(
                body, request, builder, _PLAIN_TOKENS if model.is_backbone else None
            )


def chat_requests(model: Model, body: ChatBody, *, may_cut: bool = True) -> list[Request]:
    """Returns the engine's `n` requests for a body of /v1/chat/completions."""
    if model.for_rows is None:
        raise refusal("model", "the backbone has no chat template. Use /v1/completions.")
    with _as_the_fault_of("messages"):
        _check_answers_in_text(model)
        builder = model.for_rows.with_options(options_of(body))
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        if builder.encoder.task.template.messages_field is None:
            given: Any = _only_question(messages, _own_system_text(builder, body.fields))
        elif messages and messages[-1]["role"] == "assistant":
            raise refusal("messages", "the last one is the assistant's. End with the user's.")
        else:
            given = messages
        tools, options = tool_choice(body), template_fields(body, builder.encoder.task.template)
        _check_size(model, builder, "messages", [given, body.fields, options])
        row = _row(builder, "messages", given, body.fields)
        row = replace(row, fields={**row.fields, **options})
        request = _request(model, builder, row, tools)
        if request.input.truncated and not may_cut:
            raise _over_the_limit(builder, row.origin)
        check_calls_can_be_read(body, request)
        # A task's own length of answers says nothing of calls to a request's tools.
        room = builder.room_after(request.input) if model.is_backbone or body.tools else None
        return sequences_for(body, request, builder, room)


def _request(model: Model, builder: RequestBuilder, row: Record, tools: ToolChoice) -> Request:
    """Returns a row's request, or refuses a row that the model would have to cut and may not."""
    request = builder.for_row(row, None if model.cuts_inputs else 1, tools)
    if request.input.truncated and not model.cuts_inputs:
        raise _over_the_limit(builder, row.origin)
    return request


def embedding_requests(model: Model, body: EmbeddingBody) -> Iterator[Request]:
    """Yields the engine's request for each text in a body of /v1/embeddings."""
    builder = model.for_rows
    if builder is None or not _embeds(builder):
        raise refusal("model", "gives no embeddings. Name a retrieval task, or a bare BERT.")
    if not all(body.texts):
        raise refusal("input", "has an empty text. Leave it out.")
    with _as_the_fault_of("input"):
        for text in body.texts:
            _check_size(model, builder, "input", text)
            row = Record("input", {body.input_type: text})
            yield _request(model, builder, row, ToolChoice())


def _check_size(model: Model, builder: RequestBuilder, param: str, given: Any) -> None:
    """Refuse an input that cannot be cut and is far too long, before tokenising it."""
    task = builder.encoder.task
    may_cut = task.template.truncate_field or task.template.messages_field or _embeds(builder)
    most = _MAX_CHARACTERS_PER_TOKEN * task.row_format.max_seq_length
    if not (model.cuts_inputs and may_cut) and len(str(given)) > most:
        raise _over_the_limit(builder, param)


def _over_the_limit(builder: RequestBuilder, param: str) -> ApiError:
    limit = builder.encoder.task.row_format.max_seq_length
    return too_long(param, f"is longer than the model's {limit:,} tokens. Shorten it.")


def _embeds(builder: RequestBuilder) -> bool:
    task = builder.encoder.task
    return "embedding" in OBJECTIVES[task.objective].result_fields(task)


def _check_answers_in_text(model: Model) -> None:
    if model.for_rows is not None and _embeds(model.for_rows):
        raise refusal("model", "gives embeddings. Use /v1/embeddings.")


def _plain_request(
    builder: RequestBuilder, prompt: str | list[int], fields: Mapping[str, Any] | None
) -> Request:
    if fields:
        raise refusal("fields", "the bare backbone has none. Give a prompt.")
    if not isinstance(prompt, str):
        return builder.for_plain_ids("prompt", prompt)
    try:
        return builder.for_plain_prompt(Record("prompt", {"prompt": prompt}))
    except TooLongError:  # its advice is for a task
        raise _over_the_limit(builder, "prompt") from None


def _own_system_text(builder: RequestBuilder, fields: Mapping[str, Any] | None) -> str:
    """Returns the task's system text as the model reads it, with the request's fields in it."""
    row, text = Record("fields", fields or {}), ""
    for part in present_parts(builder.encoder.task.template.parsed("system"), row.has):
        if isinstance(part, Text):
            text += part.text
        elif isinstance(part, Field) and row.has(part.name):
            text += row.text(part.name)
    return text.strip()


def _only_question(messages: list[dict[str, Any]], own_system: str) -> str:
    """Returns the user's text, which is all that a task that is no conversation has a place for."""
    turns = read_turns(Record("", {"messages": messages}), "messages", "user") if messages else []
    question = turns.pop() if turns and turns[-1]["role"] == "user" else {"content": ""}
    unread = [f"the user's {key!r}" for key in ("name", "tools", "tool_calls") if question.get(key)]
    for turn in turns:
        is_system = turn["role"] in ("system", "developer")
        if not (is_system and turn["content"].strip() in ("", own_system)):
            unread.append(f"a message of the role {turn['role']!r}")
    if unread:
        raise refusal(
            "messages",
            f"has {unread[0]}, but the task reads only the text of one user message. Send that "
            "alone, with any system prompt of your client switched off, or tune a task with a "
            "messages_field.",
        )
    return str(question["content"])


def _row(
    builder: RequestBuilder, param: str, given: Any, fields: Mapping[str, Any] | None
) -> Record:
    """Returns the task's row, in which `given` fills the one field that `fields` leaves."""
    encoder, fields = builder.encoder, fields or {}
    if not (given or fields):
        raise refusal(param, "has no input for the task. Give a text, or fields.")
    if given:
        has = Record(param, fields).has
        missing = [name for name in encoder.required_fields if not has(name)]
        missing = missing or [name for name in encoder.input_fields if not has(name)]
        if len(missing) != 1:
            names = ", ".join(encoder.input_fields)
            fix = f"Give all but one of {names} in fields" if missing else "Leave it empty"
            raise refusal(param, f"fills one field, and {len(missing)} are open. {fix}.")
        fields = {**fields, missing[0]: given}
    row = Record(param, fields, _refuse_recording)
    known = [*encoder.input_fields, encoder.task.template.answer_field]
    unread = [key for key in fields if key not in known]
    for name in filterfalse(row.has, encoder.input_fields):
        if alike := get_close_matches(name, unread, cutoff=0.75):
            raise refusal("fields", f"has {alike[0]!r}, which is not read. Did you mean {name!r}?")
    return row


def _refuse_recording(_: str) -> NoReturn:
    raise refusal("fields", "names a recording, and the server opens no file. Use `ptune predict`.")


@contextmanager
def _as_the_fault_of(param: str) -> Iterator[None]:
    try:
        yield
    except TooLongError as problem:
        raise too_long(param, str(problem)) from None
    except BadRowError as problem:
        raise refusal(param, str(problem)) from None
    except UserError as error:
        raise from_ptune_error(error) from None
    except RecursionError:
        raise refusal(param, "is nested too deeply.") from None
