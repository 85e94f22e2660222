"""Every turn of a conversation is scored, and tool calls by what is right about them."""

import json
import re

import pytest

from megatron_ptune import load, train
from megatron_ptune.inference.evaluation.call_metrics import TurnCalls, in_order
from megatron_ptune.utils.errors import UserError
from tests.support.call_templates import call, calling
from tests.support.caller import (
    LOOE,
    LOOP,
    TOOLS,
    WICK,
    answer,
    train_nearly_nothing,
    write_caller,
)
from tests.support.chats import turns
from tests.support.processes import ptune
from tests.support.runs import write_rows

TASK = {"taskname": "agent", "messages_field": "messages"}
CHATS = [
    LOOP,  # two right turns
    [*turns("Both?"), calling(WICK, LOOE, content="Wait.")],  # right, in another order
    [*turns("Sum?"), answer("42", reasoning_content="Otherwise.")],  # right, whatever it thinks
    [*turns("Port?"), calling(WICK)],  # wrong arguments
    [*turns("Moon?"), calling(LOOE)],  # an invalid call
    [*turns("Hi"), calling(LOOE)],  # no call
]
ROWS = [{"messages": messages, "tools": TOOLS} for messages in CHATS]


@pytest.fixture(scope="module")
def caller(tiny, tmp_path_factory):
    return write_caller(tiny("llama3"), tmp_path_factory.mktemp("turns") / "caller")


@pytest.fixture(scope="module")
def archive(caller):
    rows = write_rows(caller.parent / "held-out.jsonl", ROWS)
    data = {"validation_ds": [str(rows)]}
    return train_nearly_nothing(caller, caller.parent / "agent", TASK, ROWS[1:2], data=data)


def test_each_turn_counts_for_each_step_to_a_right_call(archive):
    scores = load(archive).evaluate(ROWS, tokens_to_generate=80)
    expected = {
        "rows": 6,
        "turns": 7,
        "accuracy": 4 / 7,
        "call_accuracy": 4 / 7,
        "call_decision_accuracy": 6 / 7,
        "function_accuracy": 3 / 5,
        "argument_accuracy": 2 / 5,
        "valid_calls": 3 / 4,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_wrong_earlier_turn_counts_and_rows_without_tools_have_no_call_scores(archive):
    rows = [{"messages": turns("Tide?", "No idea.", "Tide?", "Never right.")}]
    scores = load(archive).evaluate(rows)
    assert (scores["turns"], scores["accuracy"], "call_accuracy" in scores) == (2, 0.5, False)


def test_an_earlier_question_that_is_too_long_counts_as_cut_and_wrong(archive):
    rows = [{"messages": turns("far " * 200, "No idea.", "Tide?", "No idea.")}]
    scores = load(archive, ["model.data.max_seq_length=100"]).evaluate(rows)
    assert (scores["accuracy"], scores["truncated"]) == (0.5, 1)


def test_the_report_has_the_baselines_and_the_wrong_calls(archive):
    page = re.sub(r"\s*<[^>]*>\s*", " ", (archive.parent / "report.html").read_text())
    page = " ".join(page.split())
    assert "on 7 turns of 6 validation rows" in page
    assert "never calling 28.6%" in page
    assert "the untuned model 57.1%" in page
    for fault in ("Wrong arguments: 1.", "Invalid call: 1.", "No call: 1.", "Rye"):
        assert fault in page.partition("Wrong calls")[2]


def test_validation_counts_each_turn_without_decoding(archive):
    lines = map(json.loads, (archive.parent / "metrics.jsonl").read_text().splitlines())
    (validation,) = [line for line in lines if "val_rows" in line]
    assert validation["val_accuracy"] == pytest.approx(2 / 7)  # here the very tokens must be right


def test_archives_are_compared_on_the_turns_that_both_learn(archive, caller, tmp_path, capsys):
    task = TASK | {"assistant_turns": "last"}
    other = train_nearly_nothing(caller, tmp_path / "last", task, ROWS[1:2])
    rows = caller.parent / "held-out.jsonl"
    for second, extent in [(archive, "7 turns of 6 rows"), (other, "6 rows")]:
        ptune("compare", archive, second, rows)
        assert f"call_accuracy on {extent}" in capsys.readouterr().out


def test_python_and_predict_give_calls_and_reasoning_apart(archive, tmp_path):
    both, summed = load(archive).generate(ROWS[1:3])
    assert (both.text, both.tool_calls, both.finish_reason) == ("Wait.", [LOOE, WICK], "tool_calls")
    assert (summed.text, summed.reasoning, summed.tool_calls) == ("42", "Six sevens.", None)
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[1:3])
    ptune("predict", archive, rows, "--output", tmp_path / "out.jsonl")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["tool_calls"], second["reasoning"]) == ([LOOE, WICK], "Six sevens.")


@pytest.mark.parametrize("spelt", [list, json.dumps], ids=["lists", "text"])
def test_rows_whose_answer_is_a_list_of_calls_need_no_config(caller, tmp_path, capsys, spelt):
    answers = [[LOOE["function"], WICK["function"]], [LOOE["function"]], []]
    rows = [
        {"id": n, "query": f"Tide at {n}?", "tools": spelt(TOOLS), "answers": spelt(answers[n % 3])}
        for n in range(21)
    ]
    data = write_rows(tmp_path / "calls.jsonl", rows)
    ptune("check", "--backbone", caller, "--data", data, "--rows", "30")
    shown = capsys.readouterr().out
    assert "messages_field: 'query'" in shown
    assert '<fn>tide<with>{"port": "Looe"}<fn>tide<with>{"port": "Wick"}<close>' in shown
    archive = train(
        None,
        ["trainer.max_steps=1", "model.optim.lr=1e-9"],
        backbone=caller,
        data=data,
        method="lora",
        output=tmp_path / "run",
    )
    scores = load(archive).evaluate([rows[1] | {"query": "Tide?"}, rows[2] | {"query": "Hi"}])
    assert scores["call_accuracy"] == 1


def test_calls_without_tools_are_json_and_with_two_inputs_are_asked_about(caller, tmp_path, capsys):
    rows = [{"query": f"Tide at {n}?", "answer": [LOOE["function"]][: n % 2]} for n in range(20)]
    ptune("check", "--backbone", caller, "--data", write_rows(tmp_path / "bare.jsonl", rows))
    assert "answer_format: 'json'" in capsys.readouterr().out
    rows = [row | {"tools": TOOLS, "context": f"The sea at {n}."} for n, row in enumerate(rows)]
    with pytest.raises(UserError, match="a conversation has one question"):
        train(backbone=caller, data=rows, output=tmp_path / "run")


def test_call_accuracy_is_refused_where_it_would_measure_nothing(caller, tmp_path):
    rows, task = [{"messages": turns("a", "b")}], TASK | {"validation_metric": "call_accuracy"}
    data = {"validation_ds": [str(write_rows(tmp_path / "held-out.jsonl", rows))]}
    with pytest.raises(UserError, match="have no tools and no calls"):
        train_nearly_nothing(caller, tmp_path / "run", task, ROWS, data=data)


@pytest.mark.parametrize(
    ("due", "made", "fault"),
    [
        ([call("f", a=1, b=[2])], [call("f", b=[2.0], a=1)], None),
        ([call("f", a=1)], [call("f", a="1")], "wrong arguments"),
        ([call("f", a=1)], [call("f", a=True)], "wrong arguments"),
        ([call("f")], [call("g")], "wrong function"),
        ([call("f")], [call("f"), call("f")], "wrong number of calls"),
        ([], [call("f")], "no call was due"),
    ],
)
def test_a_fault_is_named(due, made, fault):
    assert TurnCalls(in_order(due), in_order(made)).fault == fault
