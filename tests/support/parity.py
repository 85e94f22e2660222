"""Runs and calls on several ranks, and the answers of one process that they must equal."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property

import pytest

from megatron_ptune import load
from megatron_ptune.formats.storage.archive import read_archive
from tests.support.runs import DEEP, DEEP_LORA, LORA, TPMLP, numbers_in, read_metrics, run_folder

TOLERANCE = 1e-4
LAYOUT_KEYS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "data_parallel_size")

# Five validation rows at batch 4 leave one row, fewer than the replicas; training then goes on.
COMMON = {
    "trainer.max_steps": 4,
    "trainer.val_check_interval": 2,
    "trainer.gradient_clip_val": 0.05,
    # The default rate is for real backbones. On random ones it magnifies rounding step by step.
    # steps.py tests that rate.
    "model.optim.name": "adamw",
    "model.optim.lr": 0.01,
    "model.global_batch_size": 6,
    "model.validation_global_batch_size": 4,
}
METHODS = {
    "table": {},
    "tpmlp": TPMLP,
    "adafactor": TPMLP | {"model.optim.name": "adafactor"},
    "lstm": TPMLP | {"model.p_tuning": {"encoder_type": "lstm", "dropout": 0.2}},
    "deep": DEEP,
    "lora": LORA,
    "deep-lora": DEEP_LORA,
    "lora-taught": LORA,
    "lora-passages": DEEP_LORA,
    "lora-pairs": LORA,
    "deep-marks": DEEP,
    # A group's answers must differ in length, or its loss is zero and only rounding is compared.
    "lora-reward": DEEP_LORA | {"model.inference.regex": "[a-m]|[n-z]{2,12}"},
    "taught": {},
    "deep-taught": DEEP,
    "chat": {},
    "deep-chat": DEEP,
    "muon": {"model.optim.name": "muon"},
    "deep-muon": DEEP | {"model.optim.name": "muon"},
    "speech": {"model.optim.module_lr": 1e-4},
    "ramp": {"model.rampup_batch_size": [1, 1, 5]},
    "no-prompts": {"model.virtual_prompt_style": "no-prompts"},
}

TWO_RANKS = {
    "tp": ["model.tensor_model_parallel_size=2"],
    "pp": ["model.pipeline_model_parallel_size=2"],
    "dp": ["model.data_parallel_size=auto"],
}
FLOAT32 = ["trainer.precision=32"]  # a GPU's default rounds too much for equal answers


@dataclass
class Case:
    model: str
    method: str
    layout: tuple[int, int, int]
    settings: dict = field(default_factory=dict)

    @property
    def ranks(self):
        return self.layout[0] * self.layout[1] * self.layout[2]

    @property
    def changes(self):
        settings = dict(zip(LAYOUT_KEYS, self.layout, strict=True)) | self.settings
        return COMMON | METHODS[self.method] | {f"model.{k}": v for k, v in settings.items()}

    def __str__(self):
        extras = "".join(f"-{key}={value}" for key, value in self.settings.items())
        return f"{self.model}-{self.method}-{'x'.join(map(str, self.layout))}{extras}"


def assert_same_run(config, expected):
    for key in ("train_loss", "grad_norm", "val_loss"):
        close = pytest.approx(read_metrics(expected, key), rel=TOLERANCE)
        assert read_metrics(config, key) == close, key
    for key in ("step", "lr", "consumed_samples", "tokens", "val_accuracy"):
        assert read_metrics(config, key) == read_metrics(expected, key), key
    assert set(read_metrics(config, "val_rows")) == {5}
    fingerprints = {read_archive(run_folder(x)).backbone.fingerprint for x in (config, expected)}
    assert len(fingerprints) == 1


@dataclass
class Call:
    """`load(archive, overrides).method(inputs, **options)`"""

    method: str
    archive: str | None
    overrides: list[str]
    inputs: object
    options: dict = field(default_factory=dict)

    def job(self, layout, record, keep=False):
        """For worker.py. With `keep`, the model stays loaded for later such jobs."""
        overrides = self.overrides + FLOAT32 + TWO_RANKS[layout]
        return asdict(self) | {"overrides": overrides, "record": str(record), "keep": keep}

    @cached_property
    def in_one_process(self):
        model = load(self.archive, self.overrides + FLOAT32)
        result = getattr(model, self.method)(self.inputs, **self.options)
        return json.loads(json.dumps(result, default=asdict))


def read_result(record):
    """Of a call's job, which is the same on both ranks."""
    first, second = (json.loads(record.with_suffix(f".{rank}").read_text()) for rank in (0, 1))
    assert first == second
    return first


def assert_same_scores(report, expected):
    for task in ("kind", "echo"):
        ours, theirs = (numbers_in(x["tasks"][task]) for x in (report, expected))
        assert ours == pytest.approx(theirs, rel=TOLERANCE)
