"""Calibrated probabilities, beside a known temperature and a case worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_ptune import load, train
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.inference.evaluation.calibration import calibration_of, fitted_temperature
from tests.support.runs import KIND_TASK, LORA, READING_TASKS, make_config, records, write_rows

LABELS = ["a", "b", "c", "d"]


def rows_of(shares, truths):
    return [
        SimpleNamespace(
            probabilities=dict(zip(LABELS, own, strict=False)),
            prediction=LABELS[int(np.argmax(own))],
            example=SimpleNamespace(answers=(LABELS[truth],), answer=LABELS[truth]),
        )
        for own, truth in zip(shares, truths, strict=True)
    ]


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_the_temperature_that_made_the_labels_is_found(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(4000, 4, generator=generator, dtype=torch.float64)
    truths = (logits / temperature).softmax(1).multinomial(1, generator=generator)[:, 0]
    rows = rows_of(logits.softmax(1).tolist(), truths.tolist())
    assert fitted_temperature(rows) == pytest.approx(temperature, rel=0.06)
    assert fitted_temperature(rows[:29]) == 1


def test_rows_that_are_all_right_do_not_make_it_certain():
    assert 0.5 < fitted_temperature(rows_of([[0.95, 0.05]] * 40, [0] * 40)) < 1


def test_the_scores_of_a_small_case():
    shares = [[0.95, 0.05], [0.95, 0.05], [0.15, 0.85], [0.75, 0.25], [0.45, 0.55]]
    found = calibration_of(rows_of(shares, [0, 0, 1, 1, 1]))
    assert found.error == pytest.approx((2 * 0.05 + 0.15 + 0.75 + 0.45) / 5)
    assert found.labels == {"a": (pytest.approx(2 / 3), 1, 2), "b": (1, pytest.approx(2 / 3), 3)}
    assert (found.thresholds[0.8], found.thresholds[0.9]) == ((0.55, 1, 0.8), (0.85, 0.6, 1))
    assert calibration_of(rows_of([[0.9, 0.1]], [1])).thresholds[0.8] is None


def test_no_threshold_parts_rows_that_differ_by_rounding():
    found = calibration_of(rows_of([[0.6 + 1e-7, 0.4], [0.6, 0.4]], [0, 1]))
    assert found.cutoffs == [(0.6, 1, 0.5)]


@pytest.mark.parametrize(
    ("backbone", "task"), [("gpt2", KIND_TASK | {"choices": "auto"}), ("bert", READING_TASKS[0])]
)
def test_an_archive_gives_the_probabilities_that_fit_its_validation_rows(
    tiny, tmp_path, backbone, task
):
    rows = [row | {"label": "fruit"} if n % 2 else row for n, row in enumerate(records(60))]
    changes = {"trainer.max_steps": 15, "model.optim.lr": 0.03, "exp_manager.report_rows": 60}
    changes["trainer.val_check_interval"] = 15
    changes["model.data.validation_ds"] = [write_rows(tmp_path / "noisy.jsonl", rows)]
    archive = train(make_config(tmp_path, tiny(backbone), LORA | changes, [task]))
    temperature = read_archive(archive).tasks["kind"].spec.choice_temperature

    def logs(path):
        return torch.tensor([[*x.probabilities.values()] for x in load(path).generate(rows)]).log()

    raw, calibrated = logs(archive.parent / "checkpoints/step_15"), logs(archive)
    torch.testing.assert_close(calibrated, (raw / temperature).log_softmax(1), atol=1e-4, rtol=1e-4)
    choices = read_archive(archive).tasks["kind"].spec.choices
    truths = torch.tensor([choices.index(row["label"]) for row in rows])
    assert torch.nn.functional.nll_loss(calibrated, truths) < torch.nn.functional.nll_loss(
        raw, truths
    )
    error = load(archive).evaluate(rows)["calibration"]["error"]
    assert f"probability is {error:.1%} from" in (archive.parent / "report.html").read_text()
