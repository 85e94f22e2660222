"""A document with no rows, and the command that needs no config."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune import UserError, load, train
from megatron_ptune.config.specs.prompt import is_lora
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.inference.evaluation.teacher_scores import answers_agree
from megatron_ptune.inference.teacher import document
from megatron_ptune.inference.teacher.document import is_usable
from megatron_ptune.inference.teacher.passages import split_passages
from tests.support.chats import CONVERSATION_TEMPLATES
from tests.support.processes import ptune
from tests.support.runs import (
    make_config,
    make_plan,
    read_metrics,
    records,
    results,
    write_config,
    write_rows,
)
from tests.support.teachers import document_config, eager_to_stop

TEXT = "\n\n".join(f"{row['text']}, and so it is a {row['label']}." for row in records(24))


@pytest.fixture(scope="module")
def tokenizer(tiny, tmp_path_factory):
    return make_plan(make_config(tmp_path_factory.mktemp("plan"), tiny("gpt2"))).tokenizer


@given(st.text("ab é。.\n😀", max_size=300), st.integers(8, 40))
def test_passages_lose_no_text_and_keep_to_their_size(tokenizer, text, size):
    passages = split_passages(text, tokenizer, size)
    assert "".join("".join(passages).split()) == "".join(text.split())
    # A character may be four tokens, and is never split.
    assert all(len(tokenizer.encode(passage)) <= size + 4 for passage in passages)


def test_passages_end_with_paragraphs(tokenizer):
    passages = split_passages(TEXT, tokenizer, 80)
    assert len(passages) > 2
    assert "\n\n".join(passages) == TEXT


def test_a_document_beyond_the_context_gets_questions_once(copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "is_usable", lambda *_: True)  # which random weights' are not
    config = document_config(tmp_path, eager_to_stop(copy_of("llama3")), 3 * TEXT)
    archive = train(config)
    (path,) = archive.parent.glob("questions-*.jsonl")
    rows = list(map(json.loads, path.read_text().splitlines()))
    assert {row["written_by"] for row in rows} == {config["model"]["language_model_path"]}
    assert len({row["question_kind"] for row in rows}) > 2
    assert len({row["teacher_prompt"] for row in rows}) > 2
    assert all(row["teacher_prompt"] in 3 * TEXT for row in rows)
    answers = (archive.parent / "teacher_answers.jsonl").read_text().splitlines()
    answers = list(map(json.loads, answers))
    assert {x["input"]["text"] for x in answers} <= {row["text"] for row in rows}
    quotes = [x for x in answers if x["input"]["text"].startswith("What follows")]
    assert quotes
    for quote in quotes:
        cue = quote["input"]["text"].split('"')[1]
        assert f"{cue} {quote['answer']}" in " ".join((3 * TEXT).split())

    with pytest.raises(UserError, match="give each row the part that it needs"):
        load(archive).evaluate([{"text": "Why?"}])
    child = train(None, ["trainer.max_steps=1"], parent=archive.parent, output=tmp_path / "child")
    assert (child.parent / path.name).read_text() == path.read_text()
    assert read_metrics(config, "val_tokens_saved")[0] > len(TEXT) / 4
    assert path.name not in (archive.parent / "config.yaml").read_text()  # or an edit would miss it
    expected = results(config)
    monkeypatch.setattr(document.Document, "write_rows", None)
    train(config, restart=True)
    assert results(config) == expected


def test_a_dropped_question_is_written_again(copy_of, tmp_path, monkeypatch):
    verdicts = iter([False] * 30 + [True, False] * 15 + [True] * 15)
    monkeypatch.setattr(document, "is_usable", lambda *_: next(verdicts))
    monkeypatch.setattr(document, "_QUESTION_TOKENS", 8)  # random weights never end one
    archive = train(document_config(tmp_path, copy_of("llama3"), TEXT))
    (path,) = archive.parent.glob("questions-*.jsonl")
    assert len(path.read_text().splitlines()) == 40


def test_check_plans_a_document_without_weights(copy_of, tmp_path, capsys):
    backbone = eager_to_stop(copy_of("llama3"))
    (backbone / "model.safetensors").write_bytes(b"")
    ptune("check", "--config", write_config(tmp_path, document_config(tmp_path, backbone, TEXT)))
    printed = capsys.readouterr().out
    assert "36 training, 4 validation rows" in printed
    assert "The teacher's text has" in printed


def test_a_documents_template_needs_one_field(tiny, tmp_path):
    config = document_config(tmp_path, tiny("gpt2"), TEXT)
    config["model"]["task_templates"][0]["prompt_template"] = "{text} {word}"
    with pytest.raises(UserError, match="needs just one field"):
        train(config)


@pytest.mark.parametrize(
    ("is_chat", "fields", "expected"),
    [
        (False, ["text"], {"prompt_template": "<|VIRTUAL_PROMPT_0|>\nText: {text}\nAnswer:"}),
        (False, ["text", "label"], {"answer_field": "label"}),
        (False, ["text", "kind of day"], {"answer_field": None}),
        (True, ["text"], {"user": "{text}", "answer_field": None}),
        (True, ["messages"], {"messages_field": "messages", "answer_field": None}),
        (True, None, {"user": "{question}\nAnswer in one short sentence."}),
    ],
)
def test_one_command_distils(chat_model, copy_of, tmp_path, capsys, is_chat, fields, expected):
    backbone = chat_model(CONVERSATION_TEMPLATES["tools"]) if is_chat else copy_of("llama3")
    (tmp_path / "prompt.txt").write_text("A dog is an animal. An apple is a fruit.\n")
    arguments = ["--teacher-prompt", tmp_path / "prompt.txt", "--output", tmp_path / "run"]
    if fields is None:
        arguments.append("+model.task_templates.0.questions=30")
    else:
        rows = [x | {"messages": [{"role": "user", "content": x["text"]}]} for x in records(20)]
        rows = [{name: row.get(name, row["label"]) for name in fields} for row in rows]
        arguments += ["--data", write_rows(tmp_path / "rows.jsonl", rows)]
    is_prefix = fields is not None and "label" in fields
    arguments = ["--method", "prefix"] * is_prefix + arguments
    ptune("train", "--backbone", eager_to_stop(backbone), *arguments, "trainer.max_steps=2")
    assert "KL from the teacher" in capsys.readouterr().err
    (task,) = read_archive(tmp_path / "run").tasks.values()
    assert task.spec.depth == ("layers" if is_prefix else None)
    assert any(map(is_lora, task.arrays)) != is_prefix
    assert task.settings().items() >= (expected | {"objective": "distillation"}).items()
    (result,) = load(tmp_path / "run").generate(rows[0] if fields else "Why?", tokens_to_generate=2)
    assert result.tokens


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("When did the harbour open?", True),
        ("When were harbours opened to ships?", True),
        ("When did the harbour open", False),
        ("When did Napoleon invade Russia?", False),
        ("When was it?", False),
    ],
)
def test_a_question_must_be_finished_and_about_its_passage(question, expected):
    assert is_usable(question, "When", "The harbour at Looe opened in 1850.") == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("In 1850, by royal charter.", True),
        ("The harbour opened in 1850 by charter.", True),
        ("The harbour opened in 1900, by royal charter.", False),
        ("The harbour opened.", False),
    ],
)
def test_answers_agree_by_what_they_add_to_the_question(answer, expected):
    teachers = "The harbour opened in 1850, by royal charter."
    assert answers_agree(answer, teachers, "When was the harbour opened?") == expected


@pytest.mark.parametrize(
    ("answer", "teachers", "question"),
    [
        ("15 mg", "1.5 mg", "What is the dose?"),
        ("5 degrees", "-5 degrees", "How cold?"),
        ("It is red.", "It is blue.", "Is the lid red or blue?"),
        ("It costs 10 euros", "It costs 20 euros", "Does it cost 10 or 20 euros?"),
    ],
)
def test_a_point_a_sign_or_the_other_option_makes_another_answer(answer, teachers, question):
    assert not answers_agree(answer, teachers, question)
    assert answers_agree(teachers, teachers, question)
