"""`ptune train --from`: what it inherits, holds out and reports."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from megatron_ptune import UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive, write_archive
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.processes import exit_status, ptune
from tests.support.runs import (
    DEEP_LORA,
    ECHO_TASK,
    KIND_TASK,
    make_config,
    make_plan,
    records,
    write_rows,
)
from tests.support.suites import nightly

ROWS = [{"text": f"{x['text']} {n}", "label": x["label"]} for n, x in enumerate(records(90))]
OLD = [row for row in ROWS[:60] if row["label"] != "animal"]
NEW = [row for row in ROWS if row not in OLD]
SHORT = {"trainer.max_steps": 4, "trainer.precision": 32}


def texts(run, split):
    data = make_plan(str(run / "config.yaml")).data
    return {example.record.fields["text"] for example in getattr(data, split)}


def origins(run, split):
    return {row.origin for row in getattr(make_plan(str(run / "config.yaml")).data, split).rows}


def parent_of(backbone, folder, rows=OLD, **settings):
    data = write_rows(folder / "tickets.jsonl", rows)
    overrides = SHORT | {
        "model.global_batch_size": 6,
        "model.lora.rank": 3,
        "model.optim.adapter_lr": 0.02,
    }
    train(None, overrides | settings, backbone=backbone, data=data, output=folder / "v1")
    return folder / "v1"


@pytest.mark.parametrize("backbone", ["gpt2", *nightly("flan-t5"), "bert"])
def test_a_label_is_added_in_one_command(tiny, tmp_path, caplog, backbone):
    parent, child = parent_of(tiny(backbone), tmp_path), tmp_path / "v2"
    more = write_rows(tmp_path / "more.jsonl", NEW)
    ptune(
        "train",
        "--from",
        parent,
        "--data",
        more,
        "--output",
        child,
        *(f"{k}={x}" for k, x in SHORT.items()),
    )
    before, after = (read_archive(x).tasks["tickets"].spec for x in (parent, child))
    assert after.choices == (*before.choices, "animal")
    assert after.template == before.template
    model = yaml.safe_load((child / "config.yaml").read_text())["model"]
    assert (model["global_batch_size"], model["lora"]["rank"], model["optim"]["lr"]) == (6, 3, 0.02)
    assert texts(parent, "validation") < texts(child, "validation")

    scored = [row for row in ROWS if row["text"] in texts(child, "validation")]
    answers = [load(x).generate([row["text"] for row in scored]) for x in (parent, child)]
    old, new = (
        [x.text == row["label"] for x, row in zip(each, scored, strict=True)] for each in answers
    )
    (standing,) = json.loads((child / "standings.json").read_text())["standings"]
    theirs = standing["baselines"][-1]
    assert (theirs["name"], theirs["score"]) == ("the parent", pytest.approx(sum(old) / len(old)))
    assert theirs["gain"]["value"] == pytest.approx((sum(new) - sum(old)) / len(old))
    worse = sum(x > y for x, y in zip(old, new, strict=True))
    assert f"better and {worse} worse" in caplog.text
    assert "What got worse" in (child / "report.html").read_text()


def test_what_a_parent_held_out_is_never_trained_on_though_only_its_archive_is_left(tiny, tmp_path):
    parent = parent_of(tiny("gpt2"), tmp_path)
    held, trained = texts(parent, "validation"), texts(parent, "training")
    shutil.move(parent / "prompts.ptune", tmp_path / "theirs.ptune")
    shutil.rmtree(parent)
    (tmp_path / "tickets.jsonl").unlink()
    train(None, SHORT, parent=tmp_path / "theirs.ptune", data=ROWS[::-1], output=tmp_path / "v2")
    assert held <= texts(tmp_path / "v2", "validation")
    assert trained <= texts(tmp_path / "v2", "training")
    train(None, SHORT | {"model.split_seed": 5}, parent=tmp_path / "v2", output=tmp_path / "v3")
    assert not texts(tmp_path / "v2", "validation") & texts(tmp_path / "v3", "training")


def test_a_parents_validation_file_and_relative_paths_are_followed(
    tiny, tmp_path, monkeypatch, caplog
):
    config = make_config(tmp_path, tiny("gpt2"), DEEP_LORA, [KIND_TASK | {"choices": "auto"}])
    config["model"]["data"] = {"train_ds": ["train.jsonl"], "validation_ds": ["valid.jsonl"]}
    monkeypatch.chdir(tmp_path)
    parent = train(config).parent
    monkeypatch.chdir(Path.home().parent)
    rows = [
        *records(5, skip=11),
        *({"taskname": "kind"} | row for row in ROWS if row["label"] == "tool"),
    ]
    archive = train(None, SHORT, parent=parent, data=rows, output=tmp_path / "v2")
    assert (
        read_archive(archive).tasks["kind"].tuning.method
        == read_archive(parent).tasks["kind"].tuning.method
    )
    in_the_file = {row["text"] for row in records(5, skip=11)}
    assert in_the_file < texts(archive.parent, "validation")
    assert not in_the_file & texts(archive.parent, "training")


def test_a_label_without_rows_stays_and_is_pointed_out(tiny, tmp_path, caplog):
    parent = parent_of(tiny("gpt2"), tmp_path)
    rows = [row for row in NEW if row["label"] == "animal"]
    archive = train(None, SHORT, parent=parent, data=rows, output=tmp_path / "v2")
    assert len(read_archive(archive).tasks["tickets"].spec.choices) == 3
    assert "has 'fruit', 'tool', which it may forget" in caplog.text


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_renamed_task_keeps_its_held_out_rows(chat_model, tmp_path, is_chat):
    rows = (
        [{"messages": turns(x["text"], x["label"], "Sure?", "Yes")} for x in OLD]
        if is_chat
        else OLD
    )
    parent = parent_of(chat_model(CONVERSATION_TEMPLATES["tools"]), tmp_path, rows)
    ptune("prompts", "rename", parent, "tickets", "route", "--output", tmp_path / "route.ptune")
    train(
        None,
        SHORT,
        parent=tmp_path / "route.ptune",
        data=tmp_path / "tickets.jsonl",
        output=tmp_path / "v2",
    )
    assert origins(tmp_path / "v2", "validation") == origins(parent, "validation")


@pytest.mark.parametrize(
    "changes", [{}, {"model.split_seed": 5}, {"model.data.validation_share": 0.05}]
)
def test_an_earlier_releases_parent_has_its_share_held_out_again(tiny, tmp_path, changes):
    parent = parent_of(tiny("gpt2"), tmp_path, **{"model.seed": 7, "model.split_seed": 7})
    archive = read_archive(parent)
    del archive.provenance["model"]["split_seed"]
    task = archive.tasks["tickets"]
    archive.tasks["tickets"] = replace(
        task, tuning=task.tuning.model_copy(update={"hold_outs": (), "scored_files": None})
    )
    write_archive(tmp_path / "old.ptune", archive)
    data = {"train": ROWS, "validation": OLD[:2]}
    train(None, SHORT | changes, parent=tmp_path / "old.ptune", data=data, output=tmp_path / "v2")
    held = texts(parent, "validation")
    assert not held & texts(tmp_path / "v2", "training")

    moved = (tmp_path / "tickets.jsonl").rename(tmp_path / "moved.jsonl")
    again = {"parent": tmp_path / "old.ptune", "data": ROWS, "output": tmp_path / "v3"}
    with pytest.raises(UserError, match="Name its train_ds files"):
        train(None, SHORT | changes, **again)
    train(None, SHORT | changes | {"model.data.parent_ds": [str(moved)]}, **again)
    assert not held & texts(tmp_path / "v3", "training")


@pytest.mark.parametrize("split", ["validation_ds", "test_ds"])
@pytest.mark.parametrize("loss", ["rename", "merge", "move"])
def test_a_scored_file_that_cannot_be_found_is_asked_for(tiny, tmp_path, split, loss):
    held = Path(write_rows(tmp_path / "held.jsonl", NEW[:4]))
    first = parent_of(tiny("gpt2"), tmp_path, **{f"model.data.{split}": [str(held)]})
    trained, parent = texts(first, "training"), tmp_path / "edited.ptune"
    if loss == "rename":
        ptune("prompts", "rename", first, "tickets", "route", "--output", parent)
    elif loss == "merge":
        other = train(make_config(tmp_path / "other", tiny("gpt2")))
        ptune("prompts", "merge", other, first, "--output", parent)
    else:
        parent, held = first, held.rename(tmp_path / "moved.jsonl")
    given = SHORT | {"model.new_tasks": ["tickets"]}
    again = {"parent": parent, "data": ROWS, "output": tmp_path / "v2"}
    with pytest.raises(UserError, match=f"Name its {split} files in model.data.held_out_ds"):
        train(
            None,
            given,
            **again | {"data": {"train": ROWS, "validation": OLD[:2], "test": OLD[2:4]}},
        )
    with pytest.raises(UserError, match="could be trained on"):
        train(None, given | {"model.data.train_ds": ["any.jsonl"]}, **again | {"data": None})
    train(None, given | {"model.data.held_out_ds": [str(held)]}, **again)
    assert not {row["text"] for row in NEW[:4]} & texts(tmp_path / "v2", "training")
    assert not trained & texts(tmp_path / "v2", "validation")
    train(None, given | {"model.data.keep_held_out": False}, **again | {"output": tmp_path / "v3"})


@pytest.mark.parametrize("backbone", ["gpt2", "bert"])
def test_a_validation_file_that_is_replaced_stays_held_out(tiny, tmp_path, backbone):
    held, other = (write_rows(tmp_path / f"{n}.jsonl", OLD[n : n + 4]) for n in (0, 4))
    first = parent_of(tiny(backbone), tmp_path, OLD[8:], **{"model.data.validation_ds": [held]})
    replaced = SHORT | {"model.data.validation_ds": [other]}
    train(None, replaced, parent=first, data=OLD, output=tmp_path / "v2")
    assert not {row["text"] for row in OLD[:8]} & texts(tmp_path / "v2", "training")


def test_no_objective_validates_on_inputs_that_an_earlier_one_trained_on(tiny, tmp_path, caplog):
    held = write_rows(tmp_path / "held.jsonl", NEW[:4])
    first = parent_of(tiny("gpt2"), tmp_path, **{"model.data.validation_ds": [held]})
    pairs = [{"text": x["text"], "chosen": x["label"], "rejected": "none"} for x in ROWS]
    marks = [
        {"text": x["text"], "output": x["label"], "kto_tag": n % 2} for n, x in enumerate(ROWS)
    ]
    train(None, SHORT, parent=first, data=pairs, output=tmp_path / "v2")
    train(None, SHORT, parent=tmp_path / "v2", data=marks, output=tmp_path / "v3")
    for run in (tmp_path / "v2", tmp_path / "v3"):
        assert texts(run, "validation")
        assert not texts(run, "validation") & texts(first, "training")
        assert not texts(run, "training") & texts(first, "validation")
    train(None, SHORT, parent=first, data=OLD, reward="accuracy", output=tmp_path / "v4")
    assert "has no validation rows, since its parent was trained on these inputs" in caplog.text
    supervised = SHORT | {"model.task_templates.0.objective": "generation"}
    archive = train(None, supervised, parent=tmp_path / "v2", data=pairs, output=tmp_path / "v5")
    assert read_archive(archive).tasks["tickets"].spec.objective == "generation"


def test_tasks_with_files_of_their_own_change_their_objective(tiny, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", [{"text": "a plum", "word": "plum"}])
    tasks = [KIND_TASK, ECHO_TASK | {"validation_ds": [held]}]
    parent = train(make_config(tmp_path, tiny("gpt2"), tasks=tasks))
    rows = [*records(30, ("kind", "echo")), {"taskname": "echo", "text": "a plum", "word": "plum"}]
    short = SHORT | {"trainer.max_steps": 1, "model.inference.tokens_to_generate": 2}
    train(None, short, parent=parent, data=rows, reward="token_f1", output=tmp_path / "v2")
    assert "a plum" not in texts(tmp_path / "v2", "training")


@pytest.mark.parametrize("reward", [None, "token_f1"])
def test_no_task_validates_on_the_rows_of_its_own_training_file(tiny, tmp_path, reward):
    tasks = [
        KIND_TASK | {"taskname": x, "train_ds": [write_rows(tmp_path / f"{x}.jsonl", OLD)]}
        for x in "ab"
    ]
    held = write_rows(tmp_path / "held.jsonl", [{"taskname": x} | NEW[0] for x in "ab"])
    files = {"model.data.train_ds": [], "model.data.validation_ds": [held]}
    parent = train(make_config(tmp_path / "v1", tiny("gpt2"), files, tasks))
    rows = [{"taskname": x} | row for x in "ab" for row in ROWS]
    short = SHORT | {"trainer.max_steps": 1}
    train(None, short, parent=parent, data=rows, reward=reward, output=tmp_path / "v2")
    assert texts(tmp_path / "v2", "validation")
    assert not texts(tmp_path / "v2", "validation") & {row["text"] for row in OLD}


def test_no_generation_validates_on_what_an_earlier_one_trained_on(tiny, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", NEW[:4])
    first = parent_of(tiny("gpt2"), tmp_path, **{"model.data.validation_ds": [held]})
    train(None, SHORT, parent=first, data=ROWS, output=tmp_path / "v2")
    train(None, SHORT, parent=tmp_path / "v2", output=tmp_path / "v3")
    assert texts(tmp_path / "v3", "validation") == texts(tmp_path / "v2", "validation")
    assert not texts(tmp_path / "v3", "validation") & texts(first, "training")


def test_a_task_goes_on_with_its_own_files_and_no_others(tiny, tmp_path, caplog):
    files = {
        x: write_rows(tmp_path / f"{x}.jsonl", rows) for x, rows in {"a": OLD, "b": NEW}.items()
    }
    tasks = [KIND_TASK | {"taskname": name, "train_ds": [file]} for name, file in files.items()]
    no_files = {"model.data.train_ds": [], "model.data.validation_ds": []}
    both = train(make_config(tmp_path / "both", tiny("gpt2"), no_files, tasks))
    train(None, SHORT | {"model.new_tasks": ["b"]}, parent=both, output=tmp_path / "v2")
    assert texts(tmp_path / "v2", "training") <= {row["text"] for row in NEW}

    other = train(make_config(tmp_path / "other", tiny("gpt2")))
    ptune("prompts", "merge", other, both, "--output", tmp_path / "all.ptune")
    train(
        None,
        SHORT | {"model.new_tasks": ["b"]},
        parent=tmp_path / "all.ptune",
        output=tmp_path / "v3",
    )
    assert origins(tmp_path / "v3", "training") == origins(tmp_path / "v2", "training")


def test_default_rates_stay_the_runs_own_and_an_encoding_is_kept(tiny, tmp_path):
    data = tmp_path / "rows.csv"
    data.write_text(
        "text,label\n" + "".join(f'"{x["text"]} 日本語",{x["label"]}\n' for x in OLD), "shift_jis"
    )
    given = SHORT | {"model.data.encoding": "shift_jis"}
    parent = train(None, given, backbone=tiny("gpt2"), data=data, output=tmp_path / "v1").parent
    child = train(None, SHORT, parent=parent, output=tmp_path / "v2")
    assert texts(child.parent, "training") == texts(parent, "training")
    assert read_archive(child).tasks["rows"].tuning.has_default_rates


def test_of_several_tasks_those_with_rows_go_on(tiny, tmp_path):
    parent = train(make_config(tmp_path, tiny("gpt2"), tasks=[KIND_TASK, ECHO_TASK]))
    with pytest.raises(UserError, match="has several tasks"):
        train(None, SHORT, parent=parent, data=ROWS, output=tmp_path / "v2")
    rows = [{"taskname": "kind"} | row for row in ROWS]
    before, after = (
        load(parent),
        load(train(None, SHORT, parent=parent, data=rows, output=tmp_path / "v2")),
    )
    is_same = {
        x: before.tensors(x)["embeddings"].equal(after.tensors(x)["embeddings"])
        for x in before.tasks
    }
    assert is_same == {"kind": False, "echo": True}


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "needs --output"), (["--output=x", "--method=lora"], "the parent's task and method")],
)
def test_flags_that_do_not_go_with_it_are_refused(capsys, flags, message):
    assert exit_status("train", "--from=v1", *flags) == 2
    assert message in capsys.readouterr().err
