import json
import os
from pathlib import Path

import pytest

from megatron_ptune import UserError
from megatron_ptune.data.records import Problems, read_records
from tests.support.runs import ECHO_TASK, KIND_TASK, make_config, make_plan, records, write_rows


@pytest.fixture
def rows_of(tiny, tmp_path):
    def rows_of(content, tasks=(KIND_TASK,)):
        config = make_config(tmp_path, tiny("gpt2"), tasks=tasks)
        Path(config["model"]["data"]["train_ds"][0]).write_bytes(content)
        plan = make_plan(config)
        return [plan.tokenizer.decode(row.text[4:].tolist()) for row in plan.training_rows]

    return rows_of


LINES = '{"text": "caf\u00e9\u2028!", "label": "a"}\n{"text": 1.50, "label": true, "more": [1]}\n'


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\n \n").rstrip().encode(),
    ],
)
def test_ordinary_variations_of_a_file_read_alike(rows_of, content):
    assert rows_of(content) == ["Text: caf\u00e9\u2028! Kind: a", "Text: 1.50 Kind: true"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a", "label": }', "is not JSON"),
        (b'["a", "b"]', "is not a JSON object"),
        (b"[" * 100_000, "is nested too deeply"),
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
        rows_of(b"{}\n" * 12)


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
    assert [row.task for row in make_plan(config).training_rows] == ["kind"] * 11 + ["echo"] * 2


def test_a_tokenizer_that_is_too_large_for_the_backbone_is_noticed(tiny, tmp_path):
    backbone = tmp_path / "backbone"
    backbone.mkdir()
    settings = json.loads((tiny("gpt2") / "config.json").read_text())
    (backbone / "config.json").write_text(json.dumps(settings | {"vocab_size": 100}))
    with pytest.raises(UserError, match="knows only 100 tokens"):
        make_plan(make_config(tmp_path, backbone, {"model.tokenizer": str(tiny("gpt2"))}))


def test_a_pipe_loses_no_row():
    reader, writer = os.pipe()
    os.write(writer, LINES.encode())
    os.close(writer)
    assert len(list(read_records(f"/dev/fd/{reader}", Problems()))) == 2
    os.close(reader)
