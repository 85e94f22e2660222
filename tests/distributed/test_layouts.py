"""The layout never changes the answer: a run under torchrun equals that in one process."""

from dataclasses import dataclass, field
from functools import cache

import pytest

from megatron_ptune import train
from megatron_ptune.storage.archive import read_archive
from tests.support.devices import accelerator_for
from tests.support.models import READERS
from tests.support.nemo import FIXTURES
from tests.support.processes import run_in_one_world
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    TPMLP,
    make_config,
    read_metrics,
    run_folder,
)
from tests.support.speech import with_speech

# Five validation rows at batch 4 leave one row, fewer than the replicas; training then goes on.
COMMON = {
    "trainer.max_steps": 4,
    "trainer.val_check_interval": 2,
    "trainer.gradient_clip_val": 0.05,
    # The default rate is for real backbones. On random ones it magnifies rounding step by step.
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
    "muon": {"model.optim.name": "muon"},
    "deep-muon": DEEP | {"model.optim.name": "muon"},
    "speech": {"model.optim.module_lr": 1e-4},
    "ramp": {"model.rampup_batch_size": [1, 1, 5]},
    "no-prompts": {"model.virtual_prompt_style": "no-prompts"},
}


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
    def is_resumed(self):
        """So that a machine with two GPUs tests resuming too."""
        return (self.ranks, self.method) in ((2, "deep"), (3, "speech")) or self.model == "bert"

    def __str__(self):
        extras = "".join(f"-{key}={value}" for key, value in self.settings.items())
        return f"{self.model}-{self.method}-{'x'.join(map(str, self.layout))}{extras}"


LAYOUTS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 3, 1), (2, 2, 1)]
CASES = [
    *(
        Case(model, method, layout, {"micro_batch_size": micro})
        for layout in LAYOUTS
        for model in ("gpt2", "flan-t5")
        for method in ("table", "tpmlp")
        for micro in (1, 4)
    ),
    *(Case(model, "table", (2, 2, 1)) for model in ("llama2", "llama3", "mistral", "qwen3", "t5")),
    *(
        Case(model, "deep", layout, {"micro_batch_size": 2})
        for layout in LAYOUTS[1:]
        for model in ("mistral", "flan-t5")
    ),
    Case("flan-t5", "deep", (2, 2, 1), {"activations_checkpoint_granularity": "full"}),
    *(
        Case(model, method, layout, {"sequence_parallel": True, "validation_metric": "token_f1"})
        for layout in ((2, 1, 1), (2, 2, 1))
        for model, method in (("gpt2", "tpmlp"), ("qwen3", "deep"), ("flan-t5", "table"))
    ),
    Case("gpt_rope_tp2.nemo", "table", (4, 1, 1)),
    Case("t5_absolute.nemo", "table", (2, 2, 1)),
    Case("t5_relative.nemo", "deep", (1, 3, 1)),
    *(Case("bert", "table", layout, {"micro_batch_size": 2}) for layout in LAYOUTS),
    Case("roberta", "deep", (2, 2, 1), {"sequence_parallel": True}),
    Case("gpt2", "speech", (2, 2, 1)),
    Case("flan-t5", "speech", (1, 1, 3)),
    Case("gpt2", "adafactor", (2, 2, 1)),
    *(Case(x, method, (2, 2, 1)) for x in ("gpt2", "flan-t5") for method in ("muon", "deep-muon")),
    Case("gpt2", "lstm", (2, 2, 1)),
    Case("flan-t5", "no-prompts", (2, 2, 1)),
    Case("flan-t5", "tpmlp", (2, 2, 1), {"activations_checkpoint_granularity": "full"}),
    Case("gpt2", "tpmlp", (4, 1, 1)),
    Case("gpt2", "tpmlp", (2, 1, 2)),
    Case("flan-t5", "ramp", (1, 2, 2)),
    Case("flan-t5", "table", (1, 4, 1)),
    Case("gpt2", "ramp", (1, 1, 3), {"data_parallel_size": "auto"}),
    Case("flan-t5", "table", (1, 3, 1), {"pipeline_model_parallel_split_rank": 1}),
    Case("flan-t5", "table", (1, 3, 1), {"pipeline_model_parallel_split_rank": 2}),
]


@pytest.fixture(scope="module")
def config_for(tiny, speech, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")

    def config_for(case, accelerator=None):
        accelerator = accelerator or accelerator_for(case.ranks)
        keys = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "data_parallel_size")
        settings = dict(zip(keys, case.layout, strict=True)) | case.settings
        changes = COMMON | METHODS[case.method] | {f"model.{k}": v for k, v in settings.items()}
        changes["trainer.accelerator"] = accelerator
        backbone = FIXTURES / case.model if case.model.endswith(".nemo") else tiny(case.model)
        tasks = DEEP_TASKS if case.method.startswith("deep") else [KIND_TASK, ECHO_TASK]
        tasks = READING_TASKS if case.model in READERS else tasks
        config = make_config(root / accelerator / str(case), backbone, changes, tasks)
        return with_speech(config, speech) if case.method == "speech" else config

    return config_for


@pytest.fixture(scope="module")
def run_world(config_for):
    @cache
    def run_world(ranks):
        cases = [case for case in CASES if case.ranks == ranks]
        stopped = [config_for(case) | {"stop_after": 3} for case in cases if case.is_resumed]
        return run_in_one_world(ranks, stopped + [config_for(case) for case in cases])

    return run_world


@pytest.fixture(scope="module")
def unsharded(config_for):
    @cache
    def unsharded(model, method, accelerator):
        config = config_for(Case(model, method, (1, 1, 1)), accelerator)
        if accelerator == "cpu":
            train(config)
        else:  # a GPU draws other dropout, and this process's own world is gloo's
            assert run_in_one_world(1, [config]).returncode == 0
        return config

    return unsharded


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_layout_gives_the_unsharded_answer(case, config_for, run_world, unsharded):
    world = run_world(case.ranks)
    assert world.returncode == 0, world.stderr
    ours, expected = (
        config_for(case),
        unsharded(case.model, case.method, accelerator_for(case.ranks)),
    )
    for key in ("train_loss", "grad_norm", "val_loss"):
        assert read_metrics(ours, key) == pytest.approx(read_metrics(expected, key), rel=1e-4), key
    for key in ("step", "lr", "consumed_samples", "tokens", "val_accuracy"):
        assert read_metrics(ours, key) == read_metrics(expected, key), key
    assert set(read_metrics(ours, "val_rows")) == {5}
    fingerprints = {read_archive(run_folder(c)).backbone.fingerprint for c in (ours, expected)}
    assert len(fingerprints) == 1
