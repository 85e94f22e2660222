"""What the server answers, through OpenAI's client, beside the library and transformers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModel, AutoTokenizer

from megatron_ptune import load, train
from tests.support.chats import turns
from tests.support.models import load_reference
from tests.support.runs import READING_TASKS, make_config, records
from tests.support.servers import serving

TEXTS = [row["text"] for row in records(8)]
SAMPLED = {"temperature": 1.5, "top_p": 0.9, "seed": 7}
HISTORY = turns("plum", "fruit", "an <close> otter", system="Sort.")


def test_the_models_are_the_tasks_and_the_backbone(server):
    assert server.models() == {"kind", "echo", "pair", "deep", "pick", "chat", "tiny-chat"}
    assert server.client.models.retrieve("pair").fields == ["word", "text", "hint"]
    assert server.client.models.retrieve("chat").fields == ["messages"]


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "seeded"])
def test_an_answer_is_the_librarys_whatever_else_is_running(server, library, options):
    """The cache is too small for a full batch of them."""
    asked = [(task, text) for text in TEXTS for task in ("kind", "deep", "chat", None, "echo")]

    def served(task, text):
        reply = server.complete(task or "tiny-chat", text, max_tokens=40, **options)
        return reply.choices[0].text, reply.usage.completion_tokens

    def alone(task, text):
        (x,) = library.generate(text, task=task, plain=not task, tokens_to_generate=40, **options)
        return x.text, len(x.tokens)

    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(served, *zip(*asked, strict=True)))
    assert found == [alone(*pair) for pair in asked]
    assert server.metric("preemptions_total") > 0


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5), (-0.5, 2)])
def test_penalties_and_biases_follow_openais_formula(server, backbone, frequency, presence):
    tokenizer, model = AutoTokenizer.from_pretrained(backbone), load_reference(backbone)
    given = tokenizer(TEXTS[0]).input_ids

    def written(frequency, presence, bias):
        answer = torch.tensor([], dtype=int)
        for _ in range(30):
            logits = model(torch.tensor([given + answer.tolist()])).logits[0, -1].detach()
            counts = answer.bincount(minlength=len(logits))
            logits -= frequency * counts + presence * (counts > 0)
            for id_, amount in bias.items():
                logits[id_] += amount
            answer = torch.cat([answer, logits.argmax()[None]])
        return answer.tolist()

    bias = dict.fromkeys(tokenizer.added_tokens_decoder, -100)
    bias |= {written(0, 0, bias)[0]: -100, given[-1]: 2.0}
    expected = written(frequency, presence, bias)
    assert expected != written(0, 0, bias)
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": bias}
    (choice,) = server.complete("tiny-chat", TEXTS[0], max_tokens=30, **options).choices
    assert choice.text == tokenizer.decode(expected)


def test_beams_give_the_librarys_answer_whole_or_streamed(server, library):
    (expected,) = library.generate(TEXTS[0], plain=True, num_beams=3, tokens_to_generate=9)
    options = {"max_tokens": 9, "extra": {"num_beams": 3}}
    assert server.complete("tiny-chat", TEXTS[0], **options).choices[0].text == expected.text
    chunks = server.complete("tiny-chat", TEXTS[0], stream=True, logprobs=2, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    with pytest.raises(openai.BadRequestError, match="gives one answer"):
        server.complete("tiny-chat", TEXTS[0], n=2, **options)


def test_a_batch_of_prompts_with_n_keeps_its_order_and_counts_each_prompt_once(server, library):
    reply = server.complete("kind", TEXTS[:2], n=3, max_tokens=9, **SAMPLED)
    texts = [choice.text for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == list(range(6))
    expected = library.generate(TEXTS[:2], task="kind", tokens_to_generate=9, **SAMPLED)
    assert texts[::3] == [x.text for x in expected]
    assert len(set(texts)) == 6
    assert reply.usage.prompt_tokens == server.complete("kind", TEXTS[:2]).usage.prompt_tokens


@pytest.mark.parametrize("model", ["kind", "tiny-chat", "pick"])
def test_a_stream_adds_up_to_the_whole_reply(server, model):
    options = {"n": 2, "logprobs": 2, "max_tokens": 20, "echo": model == "tiny-chat"}
    options |= {} if model == "pick" else SAMPLED
    whole = server.complete(model, TEXTS[0], **options)
    *chunks, last = server.complete(
        model, TEXTS[0], stream=True, stream_options={"include_usage": True}, **options
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [x.finish_reason for x in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        for name in ("tokens", "text_offset"):
            found = [x for part in parts for x in getattr(part.logprobs, name)]
            assert found == getattr(choice.logprobs, name)


def test_a_stop_string_ends_the_text_and_is_never_streamed(server):
    options = {"max_tokens": 30, "extra": {"min_tokens": 0}} | SAMPLED
    text = server.complete("tiny-chat", TEXTS[1], **options).choices[0].text
    stop = re.findall("[ -~]{3}", text)[-1]
    chunks = list(server.complete("tiny-chat", TEXTS[1], stop=stop, stream=True, **options))
    assert "".join(x.choices[0].text for x in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_transformers_log_probabilities_though_the_prompt_is_cached(
    server, backbone, max_tokens
):
    ids = AutoTokenizer.from_pretrained(backbone).encode(TEXTS[3])
    server.complete("tiny-chat", ids)
    (choice,) = server.complete(
        "tiny-chat", [ids], echo=True, logprobs=2, max_tokens=max_tokens
    ).choices
    model = load_reference(backbone)
    with torch.no_grad():
        for _ in range(max_tokens):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    first, *others = choice.logprobs.token_logprobs
    assert first is None
    assert others == pytest.approx(expected[range(len(others)), ids[1:]].tolist(), abs=1e-4)
    best = [max(x.values()) for x in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert len(others) == len(ids) - 1
    assert choice.text.startswith(TEXTS[3])


def test_offsets_count_characters(server):
    (choice,) = server.complete(
        "tiny-chat", "é😀 plum", echo=True, logprobs=0, max_tokens=0
    ).choices
    assert choice.text[choice.logprobs.text_offset[-1] :] == choice.logprobs.tokens[-1]


def test_a_conversation_gets_the_librarys_answer_whole_and_streamed(server, library):
    (expected,) = library.generate(HISTORY, task="chat", tokens_to_generate=8, compute_logprob=True)
    options = {"max_completion_tokens": 8, "logprobs": True, "top_logprobs": 3}
    (choice,) = server.chat("chat", HISTORY, **options).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    scored = choice.logprobs.content
    assert [x.logprob for x in scored] == pytest.approx(expected.logprobs, abs=1e-4)
    assert all(len(x.top_logprobs) == 3 and x.top_logprobs[0].bytes == x.bytes for x in scored)
    with server.client.chat.completions.stream(model="chat", messages=HISTORY, max_tokens=8) as s:
        message = s.until_done().current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", expected.text)


def test_the_bare_backbone_chats_as_transformers_does(server, backbone):
    tokenizer, history = AutoTokenizer.from_pretrained(backbone), turns("plum", "fruit", "fox")
    given = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
    length = given["input_ids"].shape[1]
    ids = load_reference(backbone).generate(given["input_ids"], max_new_tokens=8)[0, length:]
    reply = server.chat("tiny-chat", history, max_tokens=8)
    assert (
        reply.choices[0].message.content == tokenizer.decode(ids, skip_special_tokens=True).strip()
    )
    assert reply.usage.prompt_tokens == length
    assert server.chat("tiny-chat", history, {"ignore_eos": True}).usage.total_tokens == 96


def test_the_prompt_or_the_question_fills_the_field_that_is_open(server, library):
    row = {"word": "1.50", "text": TEXTS[0]}
    expected = library.generate(row, task="pair", compute_logprob=True)[0]
    parts = [{"type": "text", "text": TEXTS[0]}]
    history = [{"role": "user", "content": parts}]
    reply = server.chat("pair", history, {"fields": {"word": "1.50"}})
    assert reply.choices[0].message.content == expected.text
    assert server.complete("pair", "", {"fields": row}).choices[0].text == expected.text
    body = json.dumps({"model": "pair", "fields": row, "logprobs": 0}).replace('"1.50"', "1.50")
    reply = server.http.post(
        "/v1/completions", content=body, headers={"Content-Type": "application/json"}
    )
    found = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    # An end token, and spaces at the answer's ends, are not listed.
    runs = [expected.logprobs[start:][: len(found)] for start in range(len(expected.logprobs))]
    assert found
    assert pytest.approx(found, abs=1e-4) in runs


def test_choices_come_with_their_probabilities(server, library):
    (expected,) = library.generate(TEXTS[2], task="pick")
    (choice,) = server.chat("pick", turns(TEXTS[2]), temperature=0, max_tokens=50).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert choice.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


def test_a_response_format_binds_the_answer(server):
    class Verdict(BaseModel):
        ripe: bool

    parse = server.client.chat.completions.parse
    for model in ("tiny-chat", "deep"):
        reply = parse(model=model, messages=turns("plum"), response_format=Verdict, max_tokens=30)
        assert isinstance(reply.choices[0].message.parsed, Verdict)
    bound = {"response_format": {"type": "regex", "regex": "[0-9]{3}-é"}}
    reply = server.complete("kind", "plum", bound, max_tokens=20, n=4, **SAMPLED)
    assert all(re.fullmatch("[0-9]{3}-é", choice.text) for choice in reply.choices)


def test_bert_gives_classes_entities_and_embeddings(tiny, tmp_path):
    tasks = [*READING_TASKS]
    tasks[2] = tasks[2] | {"document_template": "the <|VIRTUAL_PROMPT_0|>{document}"}
    archive = train(make_config(tmp_path, tiny("bert"), tasks=tasks))
    model, name = load(archive), tiny("bert").name
    with serving(archive) as server:
        (choice,) = server.complete("kind", TEXTS[0]).choices
        (expected,) = model.generate(TEXTS[0], task="kind")
        assert choice.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
        chunks = list(server.chat("tags", turns("my ripe melon is old"), stream=True))
        (expected,) = model.generate("my ripe melon is old", task="tags")
        assert [x.choices[0].delta.content for x in chunks] == [expected.text]
        assert chunks[0].choices[0].entities == [pytest.approx(x) for x in expected.entities]
        assert all(0 < x["probability"] < 1 for x in expected.entities)

        embed = server.client.embeddings.create
        for kind, form in (("query", {}), ("document", {"encoding_format": "float"})):
            reply = embed(model="find", input=TEXTS, extra_body={"input_type": kind}, **form)
            expected = model.generate([{kind: text} for text in TEXTS], task="find")
            for ours, theirs in zip(reply.data, expected, strict=True):
                assert ours.embedding == pytest.approx(theirs.embedding, abs=1e-5)
        given = AutoTokenizer.from_pretrained(tiny("bert"))(TEXTS[0], return_tensors="pt")
        mean = AutoModel.from_pretrained(tiny("bert"))(**given).last_hidden_state[0].mean(0)
        found = embed(model=name, input=TEXTS[0]).data[0].embedding
        assert found == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
        with pytest.raises(openai.BadRequestError, match="longer than the model's 96"):
            embed(model=name, input="plum " * 200)
        with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
            server.complete("find", "plum")
