"""OpenAI's parameters as the options of decoding. What a body leaves out is the task's own."""

from dataclasses import replace
from typing import Any

from megatron_ptune.config.inference import CONSTRAINTS
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.server.api_errors import refusal, too_long
from megatron_ptune.server.openai_requests import (
    CompletionBody,
    GenerationBody,
    NamedFormat,
    RegexFormat,
    SchemaFormat,
)
from megatron_ptune.tasks.objective import OBJECTIVES


def options_of(body: GenerationBody) -> dict[str, Any]:
    """Returns the body's parameters of decoding, as keys of `model.inference`."""
    if body.answer_tokens is not None and (body.min_tokens or 0) > body.answer_tokens:
        raise refusal("min_tokens", "is more than max_tokens. Lower it.")
    if body.answer_tokens == 0 and not _scores_prompt(body):
        raise refusal("max_tokens", "0 is for scoring a prompt, with echo and logprobs.")
    top_k = None if body.top_k is None else max(0, body.top_k)
    options: dict[str, Any] = {
        "tokens_to_generate": body.answer_tokens or None,
        "min_tokens_to_generate": body.min_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_k": top_k,
        "repetition_penalty": body.repetition_penalty,
        "seed": body.seed,
        "num_beams": body.num_beams,
        "length_penalty": body.length_penalty,
        "end_strings": [body.stop] if isinstance(body.stop, str) else body.stop,
    }
    options = {key: value for key, value in options.items() if value is not None}
    if body.top_p == 0:  # which leaves the likeliest token alone
        options["temperature"] = 0
    elif _samples(body):
        options["greedy"] = False
    match body.response_format:
        case SchemaFormat(json_schema=named):
            options["json_schema"] = named.schema_
        case RegexFormat(regex=regex):
            options["regex"] = regex
        case NamedFormat(type="json_object"):
            options["json_schema"] = {"type": "object"}
        case NamedFormat(type="text"):
            options |= dict.fromkeys(CONSTRAINTS)  # not even the task's own
    return options


def sequences_for(
    body: GenerationBody, request: Request, builder: RequestBuilder, usual_tokens: int | None = None
) -> list[Request]:
    """Returns the request's `n` sequences, decoded as the body asks.

    `usual_tokens` takes the place of a task's own length of answers.
    """
    task, params = builder.encoder.task, request.params
    room = builder.room_after(request.input) or task.row_format.max_seq_length
    wanted = body.answer_tokens
    if task.choices:
        _check_for_choices(body, request, is_written=OBJECTIVES[task.objective].generates)
    elif (most := max(wanted or 0, body.min_tokens or 0)) > room:
        raise too_long(
            "max_tokens" if wanted else "min_tokens",
            f"is {most:,}, but after the input's {request.input.prompt_tokens:,} tokens the model "
            f"has room for {room:,}. Lower it.",
        )
    if wanted is None and usual_tokens and builder.options.tokens_to_generate is None:
        wanted = min(room, max(usual_tokens, params.min_tokens))
    if _scores_prompt(body) and (request.task is not None or request.input.encoder_ids is not None):
        raise refusal("echo", "with logprobs is for a bare backbone that has no encoder.")
    if params.beams > 1 and ((body.n or 1) > 1 or _scores_prompt(body)):
        raise refusal("num_beams", "gives one answer, and scores no prompt. Set it to 1.")
    if body.length_penalty is not None and params.beams == 1:
        raise refusal("length_penalty", "is for beam search. Give num_beams too.")
    if body.ignore_eos and params.grammar is not None:
        raise refusal(
            "ignore_eos", "cannot be used with a schema, a regex or a bound call. Leave one out."
        )
    if params.grammar is not None and (params.beams > 1 or params.min_tokens):
        param = "num_beams" if params.beams > 1 else "min_tokens"
        raise refusal(param, "cannot be used with a call that is required or strict. Leave it out.")
    params = replace(
        params,
        frequency_penalty=body.frequency_penalty or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        logit_bias=_logit_bias(body, builder),
        max_tokens=params.max_tokens if wanted is None else wanted,
        logprobs=body.likeliest is not None,
        top_logprobs=body.likeliest or 0,
        prompt_logprobs=_scores_prompt(body),
    )
    if body.ignore_eos:
        params = replace(params, stop_tokens=frozenset(), stop_strings=builder.options.end_strings)
    return replace(request, params=params, streams=bool(body.stream)).samples(body.n or 1)


def _logit_bias(body: GenerationBody, builder: RequestBuilder) -> dict[int, float]:
    biases = {int(id_): bias for id_, bias in (body.logit_bias or {}).items()}
    if (highest := max(biases, default=0)) >= builder.vocabulary_size:
        problem = f"has the id {highest}, but the model has {builder.vocabulary_size:,} tokens."
        raise refusal("logit_bias", f"{problem} Use its own tokenizer's ids.")
    return biases


def _scores_prompt(body: GenerationBody) -> bool:
    return isinstance(body, CompletionBody) and bool(body.echo) and body.logprobs is not None


def _samples(body: GenerationBody) -> bool:
    if body.temperature is not None:
        return body.temperature > 0
    return (body.top_p or 1) < 1 or (body.top_k or 0) > 0


def _check_for_choices(body: GenerationBody, request: Request, *, is_written: bool) -> None:
    """Refuse the parameters that have nothing to act on when a choice is given whole.

    Those of sampling are taken, since clients send them unasked. The likeliest choice is given.
    """
    unusable = {
        "repetition_penalty": body.repetition_penalty not in (None, 1),
        "frequency_penalty": body.frequency_penalty,
        "presence_penalty": body.presence_penalty,
        "logit_bias": body.logit_bias,
        "num_beams": body.num_beams not in (None, 1),
        "min_tokens": body.min_tokens,
        "ignore_eos": body.ignore_eos,
        "stop": body.stop,
        "response_format": body.response_format and body.response_format.type != "text",
        "logprobs": body.likeliest is not None and not is_written,
    }
    for param, is_given in unusable.items():
        if is_given:
            raise refusal(param, "is not for a task that has choices. Leave it out.")
    longest = max(map(len, request.input.choices.values()), default=0)
    if body.answer_tokens is not None and body.answer_tokens < longest:
        raise refusal("max_tokens", f"is less than the longest choice's {longest}. Raise it.")
