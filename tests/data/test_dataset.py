import json
import os
import re
from pathlib import Path

import pytest

from megatron_ptune import UserError
from tests.support.runs import ECHO_TASK, KIND_TASK, make_config, make_plan, records, write_rows


@pytest.fixture
def rows_of(tiny, tmp_path):
    def rows_of(content, tasks=(KIND_TASK,), **data):
        config = make_config(tmp_path, tiny("gpt2"), {"model.data": data}, tasks=tasks)
        Path(config["model"]["data"]["train_ds"][0]).write_bytes(content)
        plan = make_plan(config)
        return [plan.tokenizer.decode(row.text[4:].tolist()) for row in plan.data.training.rows]

    return rows_of


LINES = '{"text": "caf\u00e9\u2028!", "label": "a"}\n{"text": 1.50, "label": true, "more": [1]}\n'


def test_values_reach_the_model_as_typed(rows_of):
    assert rows_of(LINES.encode()) == ["Text: caf\u00e9\u2028! Kind: a", "Text: 1.50 Kind: true"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a", "label": }', "is not JSON"),
        (b'["a", "b"]', "is not a JSON object"),
        (b"[" * 100_000, "is nested more than 100 deep"),
        (b'{"text": "caf\xe9", "label": "a"}', "the field 'text' is not valid Unicode"),
        (b'{"taskname": "kin", "text": "a", "label": "b"}', "the task 'kin' .* mean 'kind'"),
    ],
    ids=["json", "array", "nesting", "encoding", "task"],
)
def test_a_bad_line_is_named(rows_of, line, message):
    with pytest.raises(UserError, match=rf"train\.jsonl, line 3: {message}"):
        rows_of(LINES.encode() + line)


def test_many_bad_lines_are_counted(rows_of):
    with pytest.raises(UserError, match=r"line 5: .*\n\.\.\. and 7 more bad rows\.$"):
        rows_of(b'{"a": 1}\n' * 12)


def test_an_empty_file_is_an_error(rows_of):
    with pytest.raises(UserError, match=r"train\.jsonl: has no rows"):
        rows_of(b"\n")


def test_with_several_tasks_a_row_must_name_one(rows_of):
    with pytest.raises(UserError, match=r"line 1: has no taskname.*kind, echo"):
        rows_of(LINES.encode(), [KIND_TASK, ECHO_TASK])


def test_a_task_without_rows_is_an_error(rows_of):
    with pytest.raises(UserError, match="'echo' has no training rows"):
        rows_of(json.dumps(records(1)[0]).encode(), [KIND_TASK, ECHO_TASK])


def test_rows_in_a_tasks_own_file_need_no_taskname(tiny, tmp_path):
    own = write_rows(tmp_path / "echo.jsonl", [{"text": "a", "word": "b"}] * 2)
    config = make_config(tmp_path, tiny("gpt2"))
    config["model"]["task_templates"].append(ECHO_TASK | {"train_ds": own})
    assert [row.task for row in make_plan(config).training.rows] == ["kind"] * 11 + ["echo"] * 2


def test_a_tokenizer_that_is_too_large_for_the_backbone_is_noticed(tiny, tmp_path):
    backbone = tmp_path / "backbone"
    backbone.mkdir()
    settings = json.loads((tiny("gpt2") / "config.json").read_text())
    (backbone / "config.json").write_text(json.dumps(settings | {"vocab_size": 100}))
    with pytest.raises(UserError, match="knows only 100 tokens"):
        make_plan(make_config(tmp_path, backbone, {"model.tokenizer": str(tiny("gpt2"))}))


def test_a_pipe_is_refused_rather_than_read_short(tiny, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    config = make_config(tmp_path, tiny("gpt2"), {"model.data.train_ds": str(tmp_path / "pipe")})
    with pytest.raises(UserError, match="cannot be a pipe"):
        make_plan(config)


BAD_LINES = (
    b'{"text": "a"\n{"text": "a"}\n{"text": null, "label": "b"}\n{"text": "a", "label": " "}\n'
    b'{"taskname": "other", "text": "a", "label": "b"}\n'
    + json.dumps({"text": "plum " * 200, "label": "b"}).encode()
)


def test_bad_rows_are_skipped_on_request_and_counted_at_every_start(rows_of, capsys):
    for _ in range(2):
        assert len(rows_of(LINES.encode() + BAD_LINES, skip_bad_rows=True)) == 2
        assert re.search(
            r"Skipped 6 bad rows:\n.*line 3: is not JSON(.*\n){5}\.\.\. and 1 more",
            capsys.readouterr().err,
        )
    with pytest.raises(UserError, match="line 3: is not JSON"):
        rows_of(LINES.encode() + BAD_LINES)


def test_a_file_of_nothing_but_bad_rows_is_not_skipped(rows_of):
    with pytest.raises(UserError, match="line 2: has no field 'label'"):
        rows_of(BAD_LINES, skip_bad_rows=True)


@pytest.fixture
def plan_with(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan_with(tasks=(KIND_TASK,), **data):
        config = make_config(tmp_path / "unused", tiny("gpt2"), tasks=tasks)
        config["model"]["data"] = data
        return make_plan(config)

    return plan_with


def texts(examples):
    return [example.record.text("text") for example in examples]


def numbered(path, numbers):
    return write_rows(path, [{"text": str(number), "label": "a"} for number in numbers])


def test_a_path_a_list_and_a_glob_give_the_same_rows(plan_with, tmp_path):
    numbered(tmp_path / "whole[1].jsonl", range(4))
    numbered(tmp_path / "part-2.jsonl", [2, 3])
    (tmp_path / "part-1.csv").write_text("text,label\n0,a\n1,a\n")
    sources = ["whole[1].jsonl", ["part-1.csv", "part-2.jsonl"], "part-*"]
    plans = [plan_with(train_ds=source) for source in sources]
    assert [texts(plan.data.training) for plan in plans] == [["0", "1", "2", "3"]] * 3
    assert plans[0].digests == plans[1].digests == plans[2].digests
    with pytest.raises(UserError, match=r"prt-\* matches no file"):
        plan_with(train_ds="prt-*")


def test_dataset_root(plan_with, tmp_path, capsys):
    numbered(tmp_path / "training.jsonl", [0, 1])
    numbered(tmp_path / "dev.jsonl", [2])
    (tmp_path / "test.csv").write_text("text,label\n3,a\n")
    plan = plan_with(dataset_root=".")
    assert [texts(x) for x in (plan.data.training, plan.data.validation, plan.data.test)] == [
        ["0", "1"],
        [],
        ["3"],
    ]
    assert "no validation.jsonl. To use one of dev.jsonl" in capsys.readouterr().err
    assert texts(plan_with(dataset_root=".", validation_ds="dev.jsonl").validation) == ["2"]
    numbered(tmp_path / "test.jsonl", [4])
    with pytest.raises(UserError, match=r"has test\.csv and test\.jsonl"):
        plan_with(dataset_root=".")


def test_weights_are_the_entries_shares_of_the_samples(plan_with, tmp_path):
    numbered(tmp_path / "big-1.jsonl", range(50))
    numbered(tmp_path / "big-2.jsonl", range(50, 100))
    numbered(tmp_path / "small.jsonl", [100, 101])
    plan = plan_with(train_ds=["big-*", "small.jsonl"], train_weights=[1, 3])
    files = [row.origin[:3] for samples in (0, 16) for row in plan.data.batch(samples)[:4]]
    assert sorted(files) == ["big"] * 2 + ["sma"] * 6
    with pytest.raises(UserError, match=r"has 1 value.* big-\*, small\.jsonl"):
        plan_with(train_ds=["big-*", "small.jsonl"], train_weights=[1])


def test_a_validation_share_keeps_equal_inputs_together_whatever_the_template(plan_with, tmp_path):
    numbered(tmp_path / "rows.jsonl", [*range(50), *range(50)])
    plan = plan_with(train_ds="rows.jsonl", validation_share=0.2)
    assert (len(plan.data.training), len(plan.data.validation)) == (80, 20)
    assert not set(texts(plan.data.training)) & set(texts(plan.data.validation))
    reworded = KIND_TASK | {"prompt_template": "{text}<|VIRTUAL_PROMPT_0|> is {label}"}
    other = plan_with([reworded], train_ds="rows.jsonl", validation_share=0.2)
    assert texts(other.validation) == texts(plan.data.validation)


def test_a_validation_file_wins_over_the_share(plan_with, tmp_path, capsys):
    numbered(tmp_path / "rows.jsonl", range(5))
    plan = plan_with(train_ds="rows.jsonl", validation_ds="rows.jsonl", validation_share=0.2)
    assert len(plan.data.training) == len(plan.data.validation) == 5
    assert "validation_share has no effect" in capsys.readouterr().err
