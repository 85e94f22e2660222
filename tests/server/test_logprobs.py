"""A reply's tokens spell its text, each once, however the text was cut."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.specs.sampling_params import SamplingParams
from megatron_ptune.data.rows import TokenizedInput
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sequences import DecodeSequence
from megatron_ptune.inference.engine.step_output import ScoredToken, StepOutput
from megatron_ptune.pretrained.opening import open_pretrained
from megatron_ptune.server.api_errors import ApiError
from megatron_ptune.server.broker import Job
from megatron_ptune.server.openai_requests import ChatBody, CompletionBody
from megatron_ptune.server.replies import ChatWriter, CompletionWriter
from megatron_ptune.server.token_logprobs import TokenSpeller
from tests.support.chats import turns

PIECES = ["saw", " is", " otter", " ", "\n", "é", "壶", "😊", "\N{REPLACEMENT CHARACTER}", " (ok)"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
SAMPLED = {"temperature": 1.5, "seed": 7, "n": 2, "max_tokens": 20}


@pytest.fixture(scope="module", params=["llama2", "gpt2"])
def tokenizer(tiny, request):
    return load_tokenizer(TokenizerConfig(), open_pretrained(str(tiny(request.param))))


def job_that_draws(ids, request, tokenizer):
    """Each token's log-probability is minus its place."""
    job, sequence = Job(), DecodeSequence(0, request, tokenizer, None, torch.device("cpu"))
    job.requests = [request]
    if request.params.prompt_logprobs:
        sequence.accept_scores([ScoredToken(id_) for id_ in request.input.decoder_ids[1:]])
    for place, id_ in enumerate(ids):
        (output,) = sequence.advance([ScoredToken(id_, -place)])
        job.put((0, output))
        if output.is_last:
            return job, output.result
    raise AssertionError("the answer has no end")


def choices_of(writer, is_streamed):
    async def read():
        if not is_streamed:
            return [await writer.whole()]
        return [event.removeprefix("data: ") async for event in await writer.events()][:-1]

    return [json.loads(reply)["choices"][0] for reply in asyncio.run(read())]


def plain_request(ids, tokenizer, **params):
    ends = frozenset([tokenizer.special.eos])
    params = SamplingParams(logprobs=True, stop_tokens=ends, **params)
    return Request(
        None, "here", TokenizedInput(encoder_ids=None, decoder_ids=np.array(ids)), params
    )


def test_each_chunks_bytes_are_its_content(tokenizer):
    speller, lead = TokenSpeller(tokenizer), tokenizer.encode("Kind:")

    @given(
        TEXTS,
        st.lists(st.sampled_from(["aw", "tt", "\n", "é", "😊", "s o"]), max_size=2),
        st.sampled_from([{}, {"task": "t"}, {"task": "t", "head": "<saw>", "tail": " (ok)"}]),
        st.booleans(),
    )
    def check(text, stops, of_task, is_streamed):
        ids = tokenizer.encode(f"Kind:{of_task.get('head', '')}{text}")[len(lead) :]
        request = plain_request(lead, tokenizer, max_tokens=99, stop_strings=tuple(stops))
        request = replace(request, streams=is_streamed, **of_task)
        job, result = job_that_draws([*ids, tokenizer.special.eos], request, tokenizer)
        body = ChatBody(model="m", messages=[], logprobs=True, stream=is_streamed)
        whole, places = "", []
        for choice in choices_of(ChatWriter(body, job, "fp", speller), is_streamed):
            content = choice["delta" if is_streamed else "message"]["content"]
            tokens = choice["logprobs"]["content"]
            assert b"".join(bytes(x["bytes"]) for x in tokens) == content.encode()
            for token in tokens:
                assert bytes(token["bytes"]) in speller.piece(ids[-int(token["logprob"])])
            whole, places = whole + content, places + [-x["logprob"] for x in tokens]
        assert whole == result.text
        assert places == sorted(set(places))

    check()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("prompt", ["saw is", " saw", "é😊 saw"])
def test_an_echo_lists_every_token_at_its_offset(tokenizer, prompt, is_streamed):
    """lm-eval drops the last entry as the answer's, so even an end token needs one."""
    ids, eos = [tokenizer.special.eos, *tokenizer.encode(prompt)], tokenizer.special.eos
    answer = [*tokenizer.encode("saw is")[len(tokenizer.encode("saw")) :], eos]
    request = plain_request(ids, tokenizer, max_tokens=9, prompt_logprobs=True)
    job, _ = job_that_draws(answer, replace(request, streams=is_streamed), tokenizer)
    body = CompletionBody(model="m", prompt=prompt, echo=True, logprobs=0, stream=is_streamed)
    choices = choices_of(CompletionWriter(body, job, "fp", TokenSpeller(tokenizer)), is_streamed)
    text = "".join(choice["text"] for choice in choices)
    tokens, offsets = (
        [x for c in choices for x in c["logprobs"][k]] for k in ("tokens", "text_offset")
    )
    assert (text, len(tokens)) == (f"{prompt} is", len(ids) + len(answer))
    spelled = b""
    for token, offset in zip(tokens, offsets, strict=True):
        assert offset == len(spelled.decode(errors="ignore"))
        part = token.removeprefix("bytes:")
        spelled += token.encode() if part == token else bytes.fromhex(part.replace("\\x", ""))
    assert spelled == text.encode()


def test_a_reply_ends_at_a_million_log_probabilities(tokenizer):
    job = Job()
    job.requests = [plain_request([5], tokenizer, max_tokens=10**6, top_logprobs=19)]
    for count in (50_000, 1):
        job.put((0, StepOutput(0, [ScoredToken(5)] * count)))

    async def read():
        outputs = job.outputs()
        await anext(outputs)
        with pytest.raises(ApiError, match="more than 1,000,000"):
            await anext(outputs)

    asyncio.run(read())


@pytest.mark.parametrize("model", ["tiny-chat", "kind", "pick"])
def test_openais_client_gathers_the_same_tokens_from_a_stream(server, model):
    """A random model also writes bytes that are no character."""
    asked = {"model": model, "messages": turns("plum"), "logprobs": True, "top_logprobs": 2}
    asked |= {"n": 2} if model == "pick" else SAMPLED | {"stop": ["e", "s"]}
    whole = server.client.chat.completions.create(**asked)
    with server.client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, gathered in zip(whole.choices, streamed.choices, strict=True):
        pieces = [bytes(x.bytes) for x in ours.logprobs.content]
        assert b"".join(pieces).decode(errors="replace") == ours.message.content
        assert [bytes(x.bytes) for x in gathered.logprobs.content] == pieces
