"""Preferences in TRL's and LLaMA-Factory's shapes, and rewards, without a config."""

import shutil

import pytest

from megatron_ptune import UserError, load, train
from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.data.records import Record
from megatron_ptune.training.auto.config_writing import choose_config
from megatron_ptune.training.auto.preference_choice import find_preferences
from megatron_ptune.training.auto.survey import survey_rows
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.feedback import write_checker
from tests.support.processes import ptune
from tests.support.runs import make_plan, records, write_rows


def reply(text):
    return {"role": "assistant", "content": text}


def said(speaker, text):
    return {"from": speaker, "value": text}


PAIRS = {
    "texts": lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b},
    "turns": lambda q, a, b: {"prompt": turns(q), "chosen": [reply(a)], "rejected": [reply(b)]},
    "whole turns": lambda q, a, b: {"chosen": turns(q, a), "rejected": turns(q, b)},
    "whole texts": lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}"},
    "ultrafeedback": lambda q, a, b: (
        {"prompt": q, "chosen": turns(q, a), "rejected": turns(q, b), "messages": turns(q, a)}
        | {"score_chosen": len(a), "score_rejected": len(b) - 9}
    ),
    "alpaca": lambda q, a, b: {"instruction": q, "input": "", "chosen": a, "rejected": b},
    "sharegpt": lambda q, a, b: (
        {"conversations": [said("human", q)], "chosen": said("gpt", a), "rejected": said("gpt", b)}
    ),
}
MARKS = {
    "texts": lambda q, a, mark: {"prompt": q, "completion": a, "label": mark},
    "turns": lambda q, a, mark: {"prompt": turns(q), "completion": [reply(a)], "label": mark},
    "alpaca": lambda q, a, mark: {"instruction": q, "output": a, "kto_tag": mark},
    "sharegpt": lambda q, a, mark: (
        {"conversations": [said("human", q), said("gpt", a)], "kto_tag": mark}
    ),
    "messages": lambda q, a, mark: {"messages": turns("Hi", "Yes?", q, a), "label": mark},
}
TEXTS = [
    (f"{x['text']} {n}?", f"It is {x['word']} {n}.", f"No {n}.") for n, x in enumerate(records(20))
]


@pytest.fixture
def backbone(chat_model):
    return chat_model(CONVERSATION_TEMPLATES["tools"])


def planned(backbone, folder, rows, target=None, reward=None):
    data, overrides = (
        write_rows(folder / "rows.jsonl", rows),
        [f"model.language_model_path={backbone}"],
    )
    chosen = choose_config(data, target, None, overrides, None, folder / "run", reward=reward)
    return make_plan(as_literal(chosen.settings))


def assert_rows(plan, expected):
    """Each row has its question once, and then these answers with their rewards."""
    for row in (plan.data.training + plan.data.validation).rows:
        question, answers = expected[int(row.origin.rpartition(" ")[2]) - 1]
        start = plan.tokenizer.decode(row.decoder_ids[: row.answer_start].tolist())
        assert (start.count(question), "It is" in start) == (1, False)
        found = [
            (plan.tokenizer.decode(x.ids.tolist()).strip(), x.reward) for x in row.continuations
        ]
        assert found == answers


@pytest.mark.parametrize("shape", PAIRS)
def test_pairs_are_read_in_every_shape(backbone, tmp_path, shape):
    plan = planned(backbone, tmp_path, [PAIRS[shape](*texts) for texts in TEXTS])
    assert_rows(plan, [(q, [(a, 1), (b, 0)]) for q, a, b in TEXTS])


def test_a_blank_prompt_is_not_taken_from_the_answers(backbone, tmp_path):
    rows = [PAIRS["texts"](*texts) for texts in [*TEXTS, ("", "I can.", "I cannot.")]]
    plan = planned(backbone, tmp_path, rows)
    (row,) = (x for x in (plan.data.training + plan.data.validation).rows if "21" in x.origin[-2:])
    assert plan.tokenizer.decode(row.continuations[0].ids.tolist()).strip() == "I can."
    with pytest.raises(UserError, match=r"line 21: .*'prompt'"):
        planned(backbone, tmp_path, [*rows[:-1], rows[-1] | {"prompt": None}])


@pytest.mark.parametrize("shape", MARKS)
def test_marked_answers_are_read_in_every_shape(backbone, tmp_path, shape):
    marked = [(q, a, True) if n % 2 else (q, b, False) for n, (q, a, b) in enumerate(TEXTS)]
    plan = planned(backbone, tmp_path, [MARKS[shape](*x) for x in marked])
    assert_rows(plan, [(q, [(answer, mark)]) for q, answer, mark in marked])


@pytest.mark.parametrize("shape", ["whole turns", "sharegpt", "whole texts"])
def test_the_tuned_task_answers_and_scores_such_rows(backbone, tmp_path, shape):
    rows = [PAIRS[shape](*texts) for texts in TEXTS]
    archive = train(
        None, ["trainer.max_steps=2"], backbone=backbone, data=rows, output=tmp_path / "run"
    )
    model = load(archive)
    (asked,), (whole,) = model.generate([TEXTS[0][0]]), model.generate(rows[:1])
    assert asked.tokens == whole.tokens
    assert 0 <= model.evaluate(rows)["pair_accuracy"] <= 1


def test_a_target_asks_for_supervised_tuning(backbone, tmp_path):
    plan = planned(backbone, tmp_path, [PAIRS["texts"](*texts) for texts in TEXTS], "chosen")
    assert plan.prompts.tasks["rows"].objective == "generation"


def test_conversations_that_part_early_are_refused(backbone, tmp_path):
    rows = [
        {"chosen": turns(q, a, "More", a), "rejected": turns(q, b, "More", a)} for q, a, b in TEXTS
    ]
    with pytest.raises(UserError, match="line 1: its conversations differ before their last turn"):
        planned(backbone, tmp_path, rows)


@pytest.mark.parametrize(
    "asked",
    [
        lambda q: {"prompt": q},
        lambda q: {"prompt": turns(q)},
        lambda q: {"question": q},
        lambda q: {"question": q, "correct_option": "It is A.", "ground_truth_text": "It is."},
        lambda q: {"prompt": q, "system": "Be brief."},
    ],
)
def test_a_functions_other_fields_are_not_read(backbone, tmp_path, asked):
    rows = [asked(q) | {"solution": a} for q, a, _ in TEXTS]
    plan = planned(backbone, tmp_path, rows, reward=write_checker(tmp_path))
    example = plan.data.training[0]
    read = plan.tokenizer.decode(example.row.decoder_ids.tolist())
    assert ("It is" in read, "Be brief." in read) == (False, "system" in rows[0])
    assert example.fields in rows


@pytest.mark.parametrize(
    ("row", "reward", "message"),
    [
        ({"riddle": "a", "gold": "b"}, "any.py:f", "Name them with --inputs"),
        ({"question": "a", "query": "b"}, "any.py:f", "Name them with --inputs"),
        ({"prompt": "a"}, "any.py", "Give FILE.py:NAME"),
        ({"prompt": "a"}, "", "Give FILE.py:NAME"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, None, "the same answer twice"),
    ],
)
def test_a_doubt_or_a_slip_is_named(backbone, tmp_path, row, reward, message):
    rows = [{key: f"{x} {n}" for key, x in row.items()} for n in range(20)]
    with pytest.raises(UserError, match=message):
        planned(backbone, tmp_path, rows, reward=reward)


def test_columns_of_outcomes_are_no_pairs():
    rows = [{"text": f"case {n}", "accepted": "yes", "rejected": "no"} for n in range(9)]
    assert find_preferences(survey_rows([("a", (Record("", row) for row in rows))])) is None


@pytest.mark.parametrize("answers", [("yes", "no"), ("4", "5")])
def test_chosen_and_rejected_are_pairs_however_short(answers):
    pair = dict(zip(("chosen", "rejected"), answers, strict=True))
    rows = (Record("", {"question": f"case {n}"} | pair) for n in range(9))
    assert find_preferences(survey_rows([("a", rows)]))["rejected_field"] == "rejected"


def test_runs_in_other_shapes_never_validate_on_what_was_trained_on(backbone, tmp_path):
    def questions(run, split):
        plan = make_plan(str(run.with_name("config.yaml")))
        texts = [
            plan.tokenizer.decode(x.decoder_ids.tolist()) for x in getattr(plan.data, split).rows
        ]
        return {q for q, _, _ in TEXTS if any(q in text for text in texts)}

    short = ["trainer.max_steps=1", "model.inference.tokens_to_generate=2"]
    chats = [{"messages": turns(q, a)} for q, a, _ in TEXTS[:10]]
    runs = [train(None, short, backbone=backbone, data=chats, output=tmp_path / "v1")]
    for shape, count in (("sharegpt", 13), ("whole turns", 16)):
        rows = [PAIRS[shape](*texts) for texts in TEXTS[:count]]
        runs.append(train(None, short, parent=runs[-1], data=rows, output=tmp_path / shape))
    asked = write_rows(tmp_path / "asked.jsonl", [{"prompt": q, "word": a} for q, a, _ in TEXTS])
    short.append(f"model.data.train_ds=[{asked}]")
    reward = write_checker(tmp_path)
    last = train(None, short, parent=runs[-1], reward=reward, output=tmp_path / "v4")
    assert questions(last, "validation")
    for run in runs:
        assert not questions(last, "validation") & questions(run, "training")
        assert not questions(last, "training") & questions(run, "validation")


def test_tasks_with_different_rewards_are_compared_by_one_metric(backbone, tmp_path, capsys):
    settings = ["trainer.max_steps=1", "model.optim.lr=1e-12", "model.inference.regex=It is"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": q, "label": a} for q, a, _ in TEXTS])
    archives = [
        train(None, settings, backbone=backbone, data=rows, reward=x, output=tmp_path / x)
        for x in ("accuracy", "token_f1")
    ]
    ptune("compare", *archives, rows)
    printed = capsys.readouterr().out
    assert "reward on 20 rows" not in printed
    assert "could be chance" in printed


def test_a_chat_goes_on_with_prompts_alone_and_is_compared_by_the_reward(
    backbone, tmp_path, capsys
):
    short = ["trainer.max_steps=1", "model.inference.tokens_to_generate=3"]
    chats = [{"messages": turns(q, a)} for q, a, _ in TEXTS]
    parent = train(None, short, backbone=backbone, data=chats, output=tmp_path / "v1")
    rows = write_rows(tmp_path / "asked.jsonl", [{"prompt": q, "word": a} for q, a, _ in TEXTS])
    reward = write_checker(tmp_path)
    child = train(None, short, parent=parent, data=rows, reward=reward, output=tmp_path / "v2")
    named = f"model.task_templates.0.reward_function={reward}"
    ptune("compare", child, shutil.copy(child, tmp_path / "copy.ptune"), rows, named)
    assert "reward on 20 rows" in capsys.readouterr().out
