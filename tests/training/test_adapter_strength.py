"""An adapter that has learned noise is stored weaker, and no other is."""

import random

import numpy as np
import pytest

from megatron_ptune import UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.training.adapter_strength import is_beyond_chance
from tests.support.runs import KIND_TASK, LORA, WORDS, make_config, read_metrics, write_rows

LAST = {"exp_manager.checkpoint_callback_params.save_best_model": False}
VOCABULARY = [word for members in WORDS.values() for word in members]


def noise(count, seed):
    """Rows whose answers have nothing to do with their texts."""
    draw = random.Random(seed).choices
    texts = (" ".join(draw(VOCABULARY, k=6)) for _ in range(2 * count))
    return [{"text": text, "label": next(texts)} for text in texts]


LABELS = [row["label"] for row in noise(4, 0) + noise(32, 1)]


@pytest.fixture
def tuned(tiny, tmp_path):
    """`tuned(name, training, validation)` gives the config and the stored task."""

    def tuned(name, training, validation, changes=None):
        files = {
            "model.data.train_ds": [write_rows(tmp_path / "training.jsonl", training)],
            "model.data.validation_ds": [write_rows(tmp_path / "validation.jsonl", validation)],
        }
        steps = {"trainer.max_steps": 40, "trainer.val_check_interval": 40, "model.optim.lr": 0.03}
        config = make_config(tmp_path / name, tiny("gpt2"), LORA | files | steps | (changes or {}))
        return config, read_archive(train(config)).tasks[KIND_TASK["taskname"]]

    return tuned


def test_an_adapter_that_has_learned_noise_is_stored_weaker(tuned, tmp_path, capsys):
    rows = noise(4, 0), noise(32, 1)
    config, weaker = tuned("best", *rows)
    assert "% of its strength" in capsys.readouterr().err
    _, last = tuned("last", *rows, LAST)
    name = next(x for x in last.arrays if x.startswith("lora_b"))
    strength = np.linalg.norm(weaker.arrays[name]) / np.linalg.norm(last.arrays[name])
    assert strength < 0.9
    for name, array in last.arrays.items():
        factor = strength if name.startswith("lora_b") else 1
        np.testing.assert_allclose(weaker.arrays[name], factor * array, rtol=1e-5)

    scores = load(tmp_path / "best" / "run").evaluate(tmp_path / "validation.jsonl")
    assert weaker.tuning.validation["val_loss"] == pytest.approx(scores["loss"], rel=1e-5)
    assert scores["loss"] < read_metrics(config, "val_loss")[-1]


def one_in_four_noise():
    """Only the rows that choose the strength gain by a lower one."""
    return [row for other in noise(64, 1) for row in (other, *noise(4, 0)[1:])]


@pytest.mark.parametrize(
    ("validation", "changes"),
    [
        (noise(4, 0) * 8, {}),
        (noise(15, 1), {}),
        (noise(32, 1), {"exp_manager.checkpoint_callback_params.monitor": "val_accuracy"}),
        (one_in_four_noise(), {}),
        (noise(32, 1), {"model.task_templates.0.choices": LABELS}),
    ],
    ids=[
        "what it has learned holds",
        "few rows",
        "another monitor",
        "all rows lose",
        "choices",
    ],
)
def test_any_other_adapter_is_stored_as_it_was_trained(tuned, validation, changes):
    config, task = tuned("run", noise(4, 0), validation, changes)
    assert task.tuning.validation["val_loss"] == read_metrics(config, "val_loss")[-1]


def test_a_continued_adapter_is_stored_as_it_was_trained(tuned, tmp_path):
    tuned("first", noise(4, 0), noise(32, 1), LAST)
    changes = {"model.restore_path": str(tmp_path / "first/run"), "model.new_tasks": ["kind"]}
    config, task = tuned("second", noise(4, 0), noise(32, 1), changes)
    assert task.tuning.validation["val_loss"] == read_metrics(config, "val_loss")[-1]


@pytest.fixture
def judged_later(tuned, tmp_path):
    """Trains with a metric that gives 1, and once the archive exists the value of `later`."""

    def judged_later(later):
        archive = str(tmp_path / "judged/run/prompts.ptune")
        value = f"{later} if os.path.exists({archive!r}) else 1"
        (tmp_path / "metric.py").write_text(f"import os\nscore = lambda *_: {value}\n")
        changes = {"model.metric_function": f"{tmp_path}/metric.py:score"}
        return tuned("judged", noise(4, 0), noise(32, 1), changes)

    return judged_later


def test_a_lower_loss_does_not_outweigh_a_metric_that_falls(judged_later):
    config, task = judged_later("0")
    assert task.tuning.validation["val_loss"] == read_metrics(config, "val_loss")[-1]


def test_a_metric_that_fails_leaves_the_whole_adapter(judged_later, tmp_path):
    with pytest.raises(UserError, match="ZeroDivisionError"):
        judged_later("1 / 0")
    assert read_archive(tmp_path / "judged/run/prompts.ptune").tasks["kind"].arrays


def test_a_gain_on_one_row_may_be_chance_and_the_same_spread_over_all_is_not():
    assert not is_beyond_chance(np.array([16.0] + [0.0] * 15))
    assert is_beyond_chance(np.array([0.5, 1.5] * 8))
