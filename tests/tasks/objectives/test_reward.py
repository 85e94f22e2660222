"""Rewards: sampling, the user's function and its faults, scores, and resuming."""

import json
import re
import tarfile
from collections import Counter
from dataclasses import replace

import pytest

from megatron_ptune import Generation, UserError, load, sweep, train
from megatron_ptune.formats.storage import archive as archives
from megatron_ptune.model.stage import Stage
from megatron_ptune.training.groups import Group
from megatron_ptune.training.live_predictor import LivePredictor
from megatron_ptune.training.rollouts import Rollouts
from tests.support.feedback import CHECKER, feedback_config, write_checker
from tests.support.processes import ptune
from tests.support.runs import (
    DEEP,
    DEEP_LORA,
    LORA,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    results,
    saved_steps,
)
from tests.support.tokenizers import WORDS
from tests.support.worker import train_until

QUESTIONS = {"prompt_template": "<|VIRTUAL_PROMPT_0|>Text: {text} Kind:", "answer_field": None}
FAULTY = """
import os, pathlib, re, time

def letters(prediction, row):
    print("noise")
    calls = pathlib.Path(__file__).with_name("calls")
    with calls.open("a") as file:
        file.write(".")
    if calls.stat().st_size > 20:
        {}
    return len(set(prediction) & set(row["word"]))
"""


def sampled(config, step=0):
    plan, train_step = make_train_step(config)
    rollouts = Rollouts(plan, LivePredictor(plan, train_step.runner.model))
    return (
        plan,
        train_step,
        rollouts.rows(plan.data.examples(0), train_step.table.current_parts(), step),
    )


@pytest.mark.parametrize(
    ("name", "method"), [("llama3", LORA), ("flan-t5", LORA), ("llama3", DEEP)]
)
def test_the_reward_rises_with_no_answers(tiny, tmp_path, caplog, name, method):
    changes = {
        "trainer.max_steps": 25,
        "model.optim.lr": 0.03 if method is LORA else 0.3,
        "exp_manager.report_rows": 9,
    }
    checker = write_checker(
        tmp_path, "def vowels(text, row):\n    return text.count('e')", "vowels"
    )
    config = feedback_config(
        tmp_path,
        tiny(name),
        "reward",
        method | changes,
        **QUESTIONS,
        reward_function=checker,
        answers_per_row=32,
        tokens_to_generate=2,
    )
    archive = train(config)
    rewards = read_metrics(config, "train_reward")
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])
    texts = [x.text for x in load(archive).generate(records(5, skip=11))]
    (standing,) = json.loads(archive.with_name("standings.json").read_text())["standings"]
    assert standing["tuned"]["value"] == pytest.approx(sum(x.count("e") for x in texts) / 5)
    assert "for the untuned model" in caplog.text
    assert "At the start" in archive.with_name("report.html").read_text()


def test_choices_are_drawn_by_their_probabilities_and_judged_by_a_metric(tiny, tmp_path):
    keys = {"choices": "auto", "reward_function": None, "answers_per_row": 1000}
    config = feedback_config(tmp_path, tiny("gpt2"), "reward", LORA, **keys)
    plan, _, rows = sampled(config)
    untuned = make_config(tmp_path / "bare", tiny("gpt2"), LORA | {"model.optim.lr": 1e-20})
    untuned["model"]["task_templates"][0]["choices"] = list(WORDS)
    model = load(train(untuned))
    for example, row in zip(plan.data.examples(0), rows, strict=True):
        (expected,) = model.generate([example.record.fields])
        by_text = {plan.tokenizer.decode(x.ids.tolist()).strip(): x for x in row.continuations}
        shares = Counter({text: x.draws / 1000 for text, x in by_text.items()})
        assert {x: shares[x] for x in WORDS} == pytest.approx(expected.probabilities, abs=0.06)
        assert all(x.reward == (text == example.answer) for text, x in by_text.items())


def test_a_right_choice_that_is_never_drawn_joins_its_group():
    answers = [Generation(text, [id_], "choice") for id_, text in enumerate("abc")]
    group = Group(answers, draws=[6, 2, 0])
    assert [(x.reward, x.draws) for x in group.continuations([0, 0, 1])] == [(0, 5), (0, 2), (1, 1)]
    assert [(x.reward, x.draws) for x in group.continuations([0, 1, 1])] == [(0, 6), (1, 2)]


def test_answers_are_sampled_under_the_grammar_and_anew_in_each_step(tiny, tmp_path):
    changes = LORA | {"model.inference.regex": "[a-e]{2}", "model.inference.greedy": True}
    config = feedback_config(tmp_path, tiny("gpt2"), "reward", changes)
    texts = []
    for step in (0, 1):
        plan, _, rows = sampled(config, step)
        texts.append([plan.tokenizer.decode(x.ids.tolist()) for r in rows for x in r.continuations])
        assert all(re.fullmatch(" ?[a-e]{2}", text) for text in texts[-1])
    assert texts[0] != texts[1]
    assert len(texts[0]) > len(rows)


@pytest.mark.parametrize("name", ["llama3", "flan-t5"])
def test_a_group_reads_its_input_once_in_both_passes(tiny, tmp_path, monkeypatch, name):
    tokens, forward = [], Stage.forward

    def counted(self, batch, *rest):
        tokens.append(len((batch.encoder or batch.decoder).ids))
        return forward(self, batch, *rest)

    monkeypatch.setattr(Stage, "forward", counted)
    changes = LORA | {"model.global_batch_size": 1}
    _, step, (row,) = sampled(feedback_config(tmp_path, tiny(name), "reward", changes))
    answers = tuple(x._replace(reward=n) for n, x in enumerate(row.continuations))
    step.run([replace(row, continuations=answers)], 1, 0.01)
    if row.encoder_ids is None:
        assert (tokens[0], tokens[-1] <= len(row)) == (row.answer_start + 3, True)
    else:
        assert tokens[0] == tokens[-1] == len(row.encoder_ids)


def test_equal_rewards_cost_no_pass_and_are_pointed_out(tiny, tmp_path, caplog):
    checker = write_checker(tmp_path, "def one(text, row):\n    return True", "one")
    changes = DEEP | {"trainer.max_steps": 6}
    config = feedback_config(tmp_path, tiny("gpt2"), "reward", changes, reward_function=checker)
    _, step, rows = sampled(config)
    assert not step.runner.prepare(rows).microbatches
    train(config)
    assert read_metrics(config, "grad_norm") == [0] * 6
    assert "all answers have had the same reward" in caplog.text


def test_resuming_is_exact_with_its_sampling(tiny, tmp_path):
    changes = DEEP_LORA | {"trainer.max_steps": 5, "trainer.val_check_interval": 2}
    whole, broken = (feedback_config(tmp_path / x, tiny("llama3"), "reward", changes) for x in "ab")
    train(whole)
    train_until(broken, 3)
    moved = write_checker(tmp_path / "moved")
    train(broken, [f"model.task_templates.0.reward_function={moved}"])
    assert results(broken) == results(whole)
    with pytest.raises(UserError, match="reward_function, for 'kind', was 'letters'"):
        train(broken, ["model.task_templates.0.reward_function=token_f1"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"fails \(ZeroDivisionError.*checker.py, line 10\)"),
        ("return None", "it gave None, and no finite number"),
        ("os._exit(7)", r"ends its process \(status 7\)"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "takes more than its reward_timeout of 1 s"),
    ],
)
def test_a_faulty_function_leaves_a_checkpoint_and_names_the_row(tiny, tmp_path, fault, message):
    checker = write_checker(tmp_path, FAULTY.format(fault))
    keys = {"reward_function": checker, "reward_timeout": 1}
    config = feedback_config(tmp_path, tiny("gpt2"), "reward", LORA, **keys)
    with pytest.raises(UserError, match=rf"train.jsonl, line \d+: .*{message}.* Step 1 is saved"):
        train(config)
    assert saved_steps(config) == [1]
    write_checker(tmp_path, CHECKER)
    train(config)
    assert len(read_metrics(config, "train_reward")) == 3


def test_an_archive_never_runs_the_function(tiny, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    checker = write_checker(tmp_path, f"open({str(marker)!r}, 'w').close()\n{CHECKER}")
    keys = QUESTIONS | {"reward_function": checker}
    archive = train(feedback_config(tmp_path, tiny("gpt2"), "reward", LORA, **keys))
    with tarfile.open(archive) as members:
        assert b"checker.py" not in members.extractfile("contents.json").read()
    stored = archives.read_archive(archive)
    task = stored.tasks["kind"]
    task.spec.options["reward_function"] = checker
    with monkeypatch.context() as patch:  # as another program could write it
        patch.setattr(archives, "without_code", lambda spec: spec)
        archives.write_archive(forged := tmp_path / "forged.ptune", stored)
    marker.unlink()

    assert load(forged).generate(records(2))
    ptune("export", forged, "--format", "peft", "--output", tmp_path / "peft")
    with pytest.raises(UserError, match="an archive runs no code"):
        load(forged).evaluate(records(2))
    with pytest.raises(UserError, match="An archive runs no code"):
        train(None, parent=forged, output=tmp_path / "v2")
    assert not marker.exists()

    named = load(forged, {"model.task_templates.0.reward_function": checker})
    assert (
        named.evaluate(tmp_path / "valid.jsonl")["reward"] == task.tuning.validation["val_reward"]
    )


def test_a_supervised_task_goes_on_under_a_reward(tiny, tmp_path, caplog):
    parent = train(make_config(tmp_path, tiny("gpt2"), DEEP))
    reward = write_checker(tmp_path)
    ptune(
        "train",
        "--from",
        parent,
        "--reward",
        reward,
        "--output",
        tmp_path / "v2",
        "trainer.max_steps=2",
        "model.task_templates.0.tokens_to_generate=4",
    )
    rows = records(5, skip=11)
    answers = load(parent).generate(rows, tokens_to_generate=4)
    expected = sum(len({*x.text} & {*row["word"]}) for x, row in zip(answers, rows, strict=True))
    (standing,) = json.loads((tmp_path / "v2/standings.json").read_text())["standings"]
    (start,) = standing["baselines"]
    assert (start["name"], start["score"]) == ("the parent", pytest.approx(expected / 5))


@pytest.mark.parametrize("kind", ["reward", "marks"])
def test_a_sweeps_winner_equals_its_run_alone(tiny, tmp_path, kind):
    changes = LORA | {"trainer.max_steps": 4}
    swept, alone = (feedback_config(tmp_path / x, tiny("gpt2"), kind, changes) for x in "ab")
    sweep(swept, vary={"model.optim.lr": [0.001, 0.002]})
    rate = max(read_metrics(swept, "lr"))
    train(alone, {"model.optim.lr": rate})
    ours, theirs = (read_metrics(x, "grad_norm") for x in (swept, alone))
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward_function": "exact"}, "should be FILE.py:NAME, or one of: accuracy"),
        ({"reward_function": None, **QUESTIONS}, "give an answer_field to compare with"),
        ({"reward_function": "absent.py:f"}, "absent.py:f cannot be loaded"),
        ({"answers_per_row": 1}, "answers_per_row"),
        (
            {"reward_function": "bleu", "answer_field": "x", "prompt_template": "{text} {x}"},
            "line 1 has no answer, and the reward bleu compares with one",
        ),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(tiny, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        make_plan(feedback_config(tmp_path, tiny("gpt2"), "reward", LORA, **keys))
