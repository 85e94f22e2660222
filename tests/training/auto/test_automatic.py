"""`ptune train --backbone --data --output`: the config that it chooses."""

import csv
import json

import datasets
import pandas
import pytest
import yaml

from megatron_ptune import UserError, load, train
from megatron_ptune.config.specs.template_syntax import field_names, parse_template
from megatron_ptune.config.yaml_io import as_override, backbone_override
from megatron_ptune.training.auto.config_writing import choose_config, leave_config
from megatron_ptune.training.auto.given_data import files_by_split
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.processes import ptune
from tests.support.runs import make_plan, records, write_rows

SHORT = ["trainer.max_steps=2", "trainer.precision=32", "model.matmul=torch"]


@pytest.fixture
def chosen(tiny, chat_model, tmp_path):
    """`chosen(row)` is the task for the rows `row(0)`, `row(1)` and so on. It must also plan."""

    def chosen(row, backbone="gpt2", target=None, inputs=None):
        folder = (
            chat_model(CONVERSATION_TEMPLATES["tools"]) if backbone == "chat" else tiny(backbone)
        )
        run = tmp_path / "run"
        overrides = [
            *backbone_override(folder),
            as_override("exp_manager.explicit_log_dir", str(run)),
        ]
        data = [row(n) for n in range(12)] if callable(row) else row
        config = leave_config(choose_config(data, target, inputs, overrides, None, run, run), run)
        make_plan(config)
        return {k: x for k, x in config["model"]["task_templates"][0].items() if k != "taskname"}

    return chosen


def test_labels_are_named_by_their_twin_and_identifiers_are_left_out(chosen):
    assert chosen(
        lambda n: {"id": n, "text": f"t{n}", "label": n % 2, "label_text": "ab"[n % 2]}
    ) == {
        "prompt_template": "Text: {text}\nLabel: {label}",
        "answer_field": "label",
        "label_map": {"0": "a", "1": "b"},
        "truncate_field": "text",
        "choices": "auto",
    }


def test_a_field_that_holds_the_whole_row_is_no_input(chosen):
    def alpaca(n):
        row = {"instruction": f"do {n}", "input": "x" * (n % 2), "output": f"y{n}"}
        return row | {"text": " ".join(row.values())}

    task = chosen(alpaca, "chat")
    assert task["user"] == "Instruction: {instruction}{?\nInput: {input}?}"
    assert (task["answer_field"], "choices" in task) == ("output", False)


def essay(n):
    return f"a longer text, number {n}"


@pytest.mark.parametrize(
    ("row", "target", "inputs"),
    [
        (
            lambda n: {"text": essay(n), "gold_label": "ab"[n % 2], "annotator_labels": ["a"]},
            None,
            ["text"],
        ),
        (
            lambda n: {"text": essay(n), "kind": "ab"[n % 2], "fine": "abcd"[n % 4]},
            "kind",
            ["text"],
        ),
        (
            lambda n: {"text": essay(n), "kind": "ab"[n % 2], "day": "xyz"[n % 3]},
            "kind",
            ["text", "day"],
        ),
        (lambda n: {"problem": essay(n), "solution": f"so {n}", "answer": -n}, None, ["problem"]),
        (lambda n: {"q": essay(n), "output": {"value": n, "normal": n}}, "output.value", ["q"]),
        (lambda n: {"q": essay(n), "chosen": f"a{n}", "rejected": f"b{n}"}, "chosen", ["q"]),
        (
            lambda n: {"q": essay(n), "response": f"r{n}", "label": "ab"[n % 2]},
            "label",
            ["q", "response"],
        ),
        (
            lambda n: {"text": f"A{n} is in B{n}.", "subject": f"A{n}", "answer": f"B{n}"},
            None,
            ["text", "subject"],
        ),
        (lambda n: {"input": str([n] * 13), "qid1": n, "output": f"{n}"}, None, ["input"]),
        (lambda n: {"Class Index": n % 2, "Title": essay(n)}, None, ["Title"]),
    ],
)
def test_the_inputs_are_the_fields_that_do_not_give_the_answer_away(chosen, row, target, inputs):
    template = chosen([row(n) for n in range(24)], target=target)["prompt_template"]
    assert field_names(parse_template(template))[:-1] == inputs


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_table_as_pandas_saves_it(chosen, tmp_path, caplog, suffix):
    texts = [f"Hi {n},\na, b, c, d\nd, e, f, g\nh, i, j, k" for n in range(12)]
    frame, path = (
        pandas.DataFrame({"text": texts, "label": list("ab" * 6)}),
        tmp_path / f"a.{suffix}",
    )
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path)
    assert chosen(path)["prompt_template"] == "Text: {text}\nLabel: {label}"
    assert "left out: 'unnamed#1', which is an identifier" in caplog.text


def test_splits_that_are_not_used_are_named(chosen, caplog):
    rows = [{"text": f"t{n}", "label": n % 2} for n in range(12)]
    unlabelled = [row | {"label": -1} for row in rows]
    chosen({"train_sft": rows, "dev_a": rows, "dev_b": rows, "test": unlabelled})
    assert "Not used: dev_a, dev_b." in caplog.text
    assert "Not used, since it has no answers: test." in caplog.text


def test_squad_has_several_right_answers(chosen):
    def row(n):
        answers = {"text": [f"a{n}"], "start": [0]}
        return {"context": f"a{n} b", "question": f"{n}?", "answers": answers}

    task = chosen(row)
    template = "Context: {context}\nQuestion: {question}\nAnswers text: {answers.text}"
    assert task["prompt_template"] == template
    assert task["answer_format"] == "any_of"


@pytest.mark.parametrize(
    ("row", "backbone", "expected"),
    [
        (
            lambda n: {"conversations": turns(f"{n}", "a")},
            "chat",
            {"messages_field": "conversations"},
        ),
        (
            lambda n: {"prompt": turns(f"{n}"), "completion": turns("", "a")[1:]},
            "chat",
            {"messages_field": "prompt", "answer_field": "completion"},
        ),
        (
            lambda n: {"prompt": f"{n}", "messages": turns(f"{n}", "a")},
            "chat",
            {"messages_field": "messages"},
        ),
        (
            lambda n: {"messages": turns("a", "b", f"{n}"), "response": "c"},
            "chat",
            {"answer_field": "response"},
        ),
        (
            lambda n: {"q": f"{n}", "answers": ["a"] * (n % 2)},
            "gpt2",
            {"empty_answer": "unanswerable"},
        ),
        (
            lambda n: {"q": f"{n}", "answers": json.dumps([{"name": "f", "port": n}] * 2)},
            "gpt2",
            {"answer_format": "json"},
        ),
        (
            lambda n: {"q": essay(n), "answers": [{"text": f"a{n}", "answer_start": n}]},
            "gpt2",
            {"answer_field": "answers.0.text"},
        ),
        (
            lambda n: {"prompt": essay(n), "chosen": f"a{n}", "rejected": f"b{n}"},
            "chat",
            {"user": "{prompt}", "answer_field": "chosen"},
        ),
        (
            lambda n: {"rejected": turns(f"{n}", "b"), "chosen": turns(f"{n}", "a")},
            "chat",
            {"objective": "preference", "answer_field": "chosen", "rejected_field": "rejected"},
        ),
        (
            lambda n: {"prompt": turns(f"{n}"), "chosen": turns("", "a")[1:], "rejected": "b"},
            "chat",
            {"messages_field": "prompt", "answer_field": "chosen"},
        ),
        (
            lambda n: {"prompt": f"is it so {n}", "messages": turns(f"is it so {n}", "a")},
            "chat",
            {"messages_field": "messages", "answer_field": None},
        ),
        (
            lambda n: {"text": f"{n}", "label": ["a", "b", "a, b"][n % 3]},
            "bert",
            {"objective": "multi-label-classification"},
        ),
        (
            lambda n: {"input": f"he go to town {n % 2}", "output": f"he goes to town {n % 2}"},
            "gpt2",
            {"answer_field": "output"},
        ),
        (lambda n: {"text": f"t{n}", "output": {"a": n}}, "gpt2", {"answer_format": "json"}),
        (lambda n: {"message": f"t{n}", "team": "ab"[n % 2]}, "t5", {"answer_field": "team"}),
        (
            lambda n: {"#1 ID": n, "#1 String": f"a{n}", "#2 String": f"b{n}", "label": n % 2},
            "bert",
            {
                "objective": "classification",
                "prompt_template": "{#1 String} [SEP] {#2 String}",
            },
        ),
        (
            lambda n: {"text": f"t{n}", "labels": ["a"] * (n % 2)},
            "bert",
            {"objective": "multi-label-classification"},
        ),
        (
            lambda n: {
                "pos_tags": [1, 2, 3],
                "tokens": ["a", "b", f"{n}"],
                "ner_tags": ["O", "O", "B-x"],
            },
            "bert",
            {"objective": "token-classification", "prompt_template": "{tokens}"},
        ),
        (
            lambda n: {"query": f"{n}", "pos_doc": "a", "neg_doc": ["b"]},
            "bert",
            {"objective": "retrieval"},
        ),
    ],
)
def test_the_shape_of_the_rows_is_found(chosen, row, backbone, expected):
    task = chosen(row, backbone)
    assert {key: task.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("row", "backbone", "target", "message"),
    [
        (lambda n: {"mr": f"a{n}", "text": f"b{n}"}, "gpt2", None, "--target .*: mr, text"),
        (lambda n: {"text": f"a{n}", "label": "b"}, "gpt2", "lable", "Did you mean 'label'"),
        (lambda n: {"a": f"a{n}", "b": f"b{n}", "lang": "xy"[n % 2]}, "gpt2", None, "--target"),
        (lambda n: {"A saw": f"a{n}", "x": "xy"[n % 2]}, "gpt2", None, "named as a label is"),
        (lambda n: {"text": "a", "label": n / 4}, "bert", None, "holds no labels"),
        (lambda n: {"messages": turns("a", "b"), "x": "c"}, "chat", "x", "a second answer"),
        (lambda n: {"messages": turns("a", "b"), "label": "xy"[n % 2]}, "chat", None, "has both"),
        (lambda n: {"messages": turns("a", "b"), "page": essay(n)}, "chat", None, "would not see"),
        (lambda n: {"text": essay(n), "label": "ab "[n % 3]}, "gpt2", None, "'label' is empty"),
        (lambda n: {"messages": turns("a", "b")}, "gpt2", None, "has no chat template"),
        (lambda n: {"text": "a" * 90, "summary": f"{n}" * 50}, "bert", None, "holds no labels"),
        (
            lambda n: {"taskname": f"t{n % 2}", "text": "a", "label": "b"},
            "gpt2",
            None,
            "several tasks",
        ),
    ],
)
def test_what_cannot_be_told_is_asked(chosen, row, backbone, target, message):
    with pytest.raises(UserError, match=message):
        chosen(row, backbone, target)


def test_named_inputs_are_read_in_their_order(chosen):
    def row(n):
        return {"Id": n, "text": essay(n), "picks": ["x", f"y{n}"], "team": "ab"[n % 2]}

    task = chosen(row, "chat", inputs=["picks", "text", "id"])
    assert task["user"] == "Picks 0: {picks.0}\nPicks 1: {picks.1}\nText: {text}\nId: {Id}"
    assert task["answer_field"] == "team"
    talk = chosen(lambda n: {"turns": turns(f"{n}", "b"), "page": essay(n)}, "chat", inputs="turns")
    assert talk == {"messages_field": "turns"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["txt"], "no row has the input 'txt'. Did you mean 'text'"),
        (["text", "label"], "'label' cannot be both"),
        (["words"], "'words' is a list of more than 12 items"),
        ([], "names no field"),
        ([1], "inputs should be a list"),
    ],
)
def test_wrong_inputs_are_refused(chosen, inputs, message):
    rows = [{"text": essay(n), "words": ["a"] * 20, "label": "ab"[n % 2]} for n in range(12)]
    with pytest.raises(UserError, match=message):
        chosen(rows, target="label", inputs=inputs)


def test_a_few_empty_cells_leave_the_text_required(chosen):
    task = chosen(
        lambda n: {"subject": f"s{n}", "body": essay(n) * (n > 0), "label": n % 2}, "chat"
    )
    assert task["user"] == "Subject: {subject}\nBody: {body}"


def test_several_files_must_have_the_same_inputs(chosen, tmp_path):
    def file(key):
        rows = [{key: essay(n), "label": "ab"[n // 6]} for n in range(12)]
        return write_rows(tmp_path / f"{key}-{key.islower()}.jsonl", rows)

    assert chosen([file("text"), file("Text")], "chat")["user"] == "{text}"
    with pytest.raises(UserError, match=r"'text' is in no row of \S*message-True.jsonl"):
        chosen([file("text"), file("message")])


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train.csv test.csv dev.csv.gz more.csv", "train test validation train"),
        ("smsTrain.csv sms_test_2.csv", "train test"),
        ("all.csv test.csv", "train test"),
        ("dev_tickets.csv sales_tickets.csv latest.csv", "train train train"),
        ("test.csv", "train"),
    ],
)
def test_among_several_files_a_name_tells_the_split(tmp_path, names, splits):
    paths, expected = [str(tmp_path / name) for name in names.split()], {}
    for path, split in zip(paths, splits.split(), strict=True):
        expected.setdefault(f"{split}_ds", []).append(path)
    assert files_by_split([*paths, paths[0]], tmp_path) == expected


def test_the_names_of_a_datasets_classes_are_used(chosen, tmp_path):
    rows = datasets.Dataset.from_list([{"text": f"t{n}", "label": n % 2} for n in range(12)])
    rows = rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    rows.save_to_disk(tmp_path / "saved")
    (tmp_path / "hub").mkdir()
    rows.to_parquet(tmp_path / "hub/train-00000-of-00001.parquet")
    for data in (rows, datasets.DatasetDict(train=rows), tmp_path / "saved", tmp_path / "hub"):
        assert chosen(data)["label_map"] == {"0": "no", "1": "yes"}
    other = rows.cast_column("label", datasets.ClassLabel(names=["yes", "no"]))
    other.to_parquet(tmp_path / "other.parquet")
    with pytest.raises(UserError, match="different classes in different files"):
        chosen([tmp_path / "hub", tmp_path / "other.parquet"])


def test_the_command_leaves_a_config_that_resumes_its_run(tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows((x["text"], x["label"]) for x in records(20))
    command = ["train", "--backbone", tiny("gpt2"), "--data", "rows.csv", "--output", "run", *SHORT]
    ptune(*command, "model.data.columns=[text,kind]")
    assert "answer_field: 'kind'" in caplog.text
    assert "for the majority answer" in caplog.text
    left = tmp_path / "run/task.yaml"
    assert yaml.safe_load(left.read_text())["model"]["virtual_prompt_style"] == "no-prompts"
    monkeypatch.chdir("/")
    train(left, ["trainer.max_steps=3"])
    assert "resuming after step 2" in caplog.text

    monkeypatch.chdir(tmp_path)
    left.write_text("edited")
    ptune(*command, "model.data.columns=[text,kind]")
    assert (left.read_text(), (tmp_path / "run/task-2.yaml").exists()) == ("edited", True)


def test_python_does_the_same_in_one_call(tiny, tmp_path):
    rows = [{"${x}": x["text"], "word": x["word"]} for x in records(20)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    losses = [
        load(
            train(
                None,
                SHORT,
                backbone=tiny("gpt2"),
                data=data,
                target="word",
                output=tmp_path / name / "run",
            )
        ).evaluate(file)["loss"]
        for name, data in (("a", file), ("b", pandas.DataFrame(rows)))
    ]
    assert losses[0] == losses[1]
    with pytest.raises(UserError, match="a config, or else backbone, data and output"):
        train(backbone=tiny("gpt2"), data=file)
