"""An adapter that has learned noise is stored weaker, and no other is."""

import random

import numpy as np
import pytest

from megatron_ptune import load, train
from megatron_ptune.formats.storage.archive import read_archive
from tests.support.runs import KIND_TASK, LORA, WORDS, make_config, read_metrics, write_rows

LAST = {"exp_manager.checkpoint_callback_params.save_best_model": False}
VOCABULARY = [word for members in WORDS.values() for word in members]


def noise(count, seed):
    """Rows whose answers have nothing to do with their texts."""
    draw = random.Random(seed).choices
    texts = (" ".join(draw(VOCABULARY, k=6)) for _ in range(2 * count))
    return [{"text": text, "label": next(texts)} for text in texts]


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


@pytest.mark.parametrize(
    ("validation", "changes"),
    [
        (noise(4, 0) * 8, {}),
        (noise(15, 1), {}),
        (noise(32, 1), {"exp_manager.checkpoint_callback_params.monitor": "val_accuracy"}),
    ],
    ids=["what it has learned holds", "few rows", "another monitor"],
)
def test_any_other_adapter_is_stored_as_it_was_trained(tuned, validation, changes):
    config, task = tuned("run", noise(4, 0), validation, changes)
    assert task.tuning.validation["val_loss"] == read_metrics(config, "val_loss")[-1]
