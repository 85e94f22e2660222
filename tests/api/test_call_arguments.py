"""Values from NumPy and pandas are taken as a file's would be, and wrong types are UserErrors."""

from decimal import Decimal
from enum import Enum
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest

from megatron_ptune import TunedModel, UserError, load, prompt_embeds, train
from tests.support.runs import (
    KIND_TASK,
    READING_TASKS,
    make_config,
    records,
    results,
    write_rows,
)

ROWS = records(3)
Word = Enum("Word", {"FRUIT": "plum", "TASK": "kind"}, type=str)


@pytest.fixture(scope="module")
def model(tuned):
    return load(tuned("gpt2"))


def vectors(model, inputs):
    """What the backbone would read: a tiny model's answers can be equal for different inputs."""
    return [x.tolist() for x in model.prompt_embeds(inputs, task="kind")]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.int64(7), "7"),
        (np.uint8(7), "7"),
        (np.float32(0.1), "0.1"),
        (np.float64(0.1), "0.1"),
        (np.True_, "true"),
        (np.str_("plum"), "plum"),
        (np.array(7), "7"),
        (Decimal("1.50"), "1.50"),
        (Word.FRUIT, "plum"),
    ],
)
def test_a_scalar_in_a_row_is_its_text(model, value, text):
    assert vectors(model, [{"text": value}]) == vectors(model, [text])


def test_an_enum_is_its_value_as_an_input_and_as_a_task(model):
    assert (
        model.prompt_embeds([Word.FRUIT], task=Word.TASK)[0].tolist() == vectors(model, ["plum"])[0]
    )


@pytest.mark.parametrize(
    "value", [float("nan"), -float("inf"), np.float32("nan"), Decimal("nan"), pd.NA, pd.NaT]
)
def test_nan_is_refused_as_in_a_file(model, tmp_path, value):
    message = "the field 'text' is null"
    with pytest.raises(UserError, match=f"input 1: {message}"):
        model.generate({"text": value, "taskname": value}, task="kind")
    data = write_rows(tmp_path / "rows.jsonl", [{"text": float("nan")}])
    with pytest.raises(UserError, match=f"line 1: {message}"):
        model.predict(data, tmp_path / "out.txt", task="kind")


TABLES = {
    "frame": pd.DataFrame,
    "itertuples": lambda rows: pd.DataFrame(rows).itertuples(),
    "iterrows": lambda rows: (row for _, row in pd.DataFrame(rows).iterrows()),
    "column": lambda rows: pd.DataFrame(rows, index=list("abc"))["text"],
    "array": lambda rows: np.array([row["text"] for row in rows]),
    "arrow": pyarrow.Table.from_pylist,
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_its_rows(model, kind):
    assert vectors(model, TABLES[kind](ROWS)) == vectors(model, ROWS)
    answers = model.generate(TABLES[kind](ROWS), task="kind", tokens_to_generate=2)
    assert answers == model.generate(ROWS, tokens_to_generate=2)


def test_a_frames_row_is_one_input_and_its_numbers_keep_their_digits(model):
    assert model.generate(pd.DataFrame(ROWS).iloc[1]) == model.generate(ROWS[1])
    frame = pd.DataFrame({"text": np.float32([0.1]), 0: [1]})
    assert vectors(model, frame) == vectors(model, ["0.1"])
    with pytest.raises(UserError, match="has the field 'text' more than once"):
        model.generate(pd.DataFrame([["a", "b"]], columns=["text", "text"]), task="kind")


def test_words_may_be_an_array_or_a_tuple(tiny, tmp_path):
    tagger = load(train(make_config(tmp_path, tiny("bert"), tasks=[READING_TASKS[1]])))
    words = ["my", "grey", "heron"]
    first, *others = tagger.generate([{"words": x} for x in (words, np.array(words), (*words,))])
    assert others == [first] * 2


def test_options_may_be_numpys(model):
    plain = {"temperature": 0.7, "top_k": 5, "seed": 3, "greedy": False, "end_strings": ["e", "a"]}
    given = {key: np.array(value)[()] for key, value in plain.items()}
    given |= {"temperature": np.float32(0.7), "task": np.str_("kind"), "plain": np.False_}
    assert model.generate(ROWS, **given) == model.generate(ROWS, **plain)
    for wrong in (np.float32("nan"), np.True_):
        with pytest.raises(UserError, match="temperature"):
            model.generate(ROWS, temperature=wrong)


def test_a_config_may_hold_numpys_values(tiny, tmp_path):
    plain, given = (make_config(tmp_path / x, tiny("gpt2"), tasks=[KIND_TASK]) for x in "ab")
    plain["model"]["optim"] = {"name": "adamw", "lr": 0.1, "betas": [0.8, 0.9]}
    given["model"]["optim"] = {"name": np.str_("adamw"), "lr": np.float64(0.1)}
    given["model"]["optim"]["betas"] = np.float32([0.8, 0.9])
    given["model"]["data"]["shuffle"] = np.True_
    given["trainer"] |= {"max_steps": np.int64(3), "precision": np.int32(32)}
    train(plain)
    train(given, np.array(["model.seed=1234"]), restart=np.False_)
    assert results(given) == results(plain)


CIRCULAR = []
CIRCULAR += [CIRCULAR, CIRCULAR]
WRONG = [7, 1.5, b"rows", object(), [7], [None], [[]], CIRCULAR, np.array(7), np.eye(2), len]
CALLS = {
    "train(config)": lambda x, **_: train(x),
    "train(overrides)": lambda x, **_: train({}, x),
    "train(restart)": lambda x, **_: train({}, restart=x),
    "load(archive)": lambda x, **_: load(x),
    "load(overrides)": lambda x, archive, **_: load(archive, x),
    "load(backbone)": lambda x, **_: load(backbone=x),
    "prompt_embeds(archive)": lambda x, **_: prompt_embeds(x, "plum"),
    "prompt_embeds(backbone)": lambda x, archive, **_: prompt_embeds(archive, "plum", backbone=x),
    "embeds(inputs)": lambda x, model, **_: model.prompt_embeds(x),
    "embeds(task)": lambda x, model, **_: model.prompt_embeds(ROWS, task=x),
    "generate(inputs)": lambda x, model, **_: model.generate(x, task="kind"),
    "generate(task)": lambda x, model, **_: model.generate(ROWS, task=x),
    "generate(plain)": lambda x, model, **_: model.generate(ROWS, plain=x),
    "generate(greedy)": lambda x, model, **_: model.generate(ROWS, greedy=x),
    "predict(data)": lambda x, model, **_: model.predict(x, "out.txt"),
    "predict(output)": lambda x, model, **_: model.predict("rows.jsonl", x),
    "predict(task)": lambda x, model, **_: model.predict("rows.jsonl", "out.txt", task=x),
    "evaluate(data)": lambda x, model, **_: model.evaluate(x),
    "evaluate(task)": lambda x, model, **_: model.evaluate("rows.jsonl", task=x),
    "TunedModel(load)": lambda x, **_: TunedModel(x),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_type_is_a_user_error_that_names_the_argument(model, tuned, call):
    name = call.partition("(")[2].rstrip("s)")
    for value in WRONG:
        with pytest.raises(UserError, match=name):
            CALLS[call](value, model=model, archive=tuned("gpt2"))


@pytest.mark.parametrize(
    ("call", "value"),
    [
        ("load(overrides)", "trainer.precision=32"),
        ("train(restart)", "false"),
        ("train(config)", None),
        ("generate(inputs)", None),
        ("generate(inputs)", Path("rows.jsonl")),
        ("evaluate(data)", ROWS[0]),
        ("evaluate(data)", [ROWS[0], "rows.jsonl"]),
        pytest.param("evaluate(data)", str(ROWS * 9), id="content"),
        ("load(archive)", "a\0b"),
    ],
)
def test_a_likely_slip_is_not_taken_for_something_else(model, tuned, call, value):
    with pytest.raises(UserError, match="should be"):
        CALLS[call](value, model=model, archive=tuned("gpt2"))


def test_a_row_with_odd_keys_or_values_is_a_user_error(model):
    for row in ({1: "plum"}, {"text": CIRCULAR}, {"text": "a", "taskname": pd.DataFrame(ROWS)}):
        with pytest.raises(UserError, match="input 1"):
            model.generate(row, task="kind")
