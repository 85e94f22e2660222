"""Training on one GPU, beside the same run on the CPU."""

from dataclasses import dataclass, field
from importlib.util import find_spec

import pytest

from megatron_ptune import train
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.training.train_step import StepResult, TrainStep
from tests.support.devices import ON_GPU, ON_STAND_IN, counted_waits, needs_gpu
from tests.support.models import MODELS, READERS, VARIANTS
from tests.support.runs import (
    DEEP,
    DEEP_LORA,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    LORA,
    READING_TASKS,
    loss_and_gradient,
    make_config,
    make_train_step,
    read_metrics,
    relative_error,
)
from tests.support.speech import with_speech
from tests.support.suites import nightly, nightly_except
from tests.support.teachers import taught_config
from tests.support.worlds import World

pytestmark = needs_gpu


@dataclass
class Case:
    model: str
    settings: dict = field(default_factory=dict)
    on_gpu_alone: dict = field(default_factory=dict)
    tolerance: float = 1e-4
    """Against the CPU's float32."""


def p_tuning(kind):
    return {"model.virtual_prompt_style": "p-tuning", "model.p_tuning.encoder_type": kind}


BF16 = {"trainer.precision": "bf16"}
EAGER = {"model.cuda_graphs": False}
RECOMPUTE = {"model.activations_checkpoint_granularity": "full"}
FALLBACK = {"model.use_flash_attention": False, "model.fused_kernels": False}
FP16 = {"trainer.precision": 16, "model.native_amp_init_scale": 128}
GENTLE = {"model.optim.name": "adamw", "model.optim.lr": 0.01}
OPTIMISERS = ("muon", "fused_adam", "adafactor")
CASES = {
    **{name: Case(name) for name in MODELS | VARIANTS | READERS},
    **{f"eager-{name}": Case(name, {}, EAGER) for name in ("gpt2", "mistral", "flan-t5", "bert")},
    "deep": Case("flan-t5", DEEP),
    "deep-bert": Case("bert", DEEP),
    "lora": Case("flan-t5", LORA),
    "deep-lora-bf16": Case("mistral", DEEP_LORA, BF16 | RECOMPUTE, 0.05),
    "lora-fp16": Case("flan-t5", LORA, FP16, 0.01),
    "deep-sinks": Case("any-gpt_oss", DEEP_LORA),
    "deep-reused-keys": Case("any-gemma4_text", DEEP),
    "latent": Case("any-deepseek_v3", LORA),
    "speech": Case("gpt2"),
    **{kind: Case("gpt2", p_tuning(kind), tolerance=1e-3) for kind in ("tpmlp", "lstm")},
    **{name: Case("gpt2", {"model.optim.name": name}) for name in OPTIMISERS},
    "deep-muon": Case("flan-t5", DEEP | {"model.optim.name": "muon"}),
    "microbatches": Case("flan-t5", on_gpu_alone={"model.micro_batch_size": 1}),
    "recompute": Case("mistral", on_gpu_alone=RECOMPUTE),
    **{f"fallback-{name}": Case(name, {}, FALLBACK) for name in ("mistral", "flan-t5")},
    "deep-bf16": Case("mistral", DEEP, BF16, 0.05),
    "bf16-t5": Case("flan-t5", {}, BF16, 0.05),
    "bf16-qwen3": Case("qwen3", {}, BF16, 0.05),
    "bf16-bert": Case("bert", {}, BF16, 0.05),
    "bf16-gemma3": Case("gemma3", {}, BF16, 0.05),
    "bf16-eager": Case("mistral", {}, BF16 | EAGER, 0.05),
    "bf16-recompute": Case("mistral", {}, BF16 | RECOMPUTE, 0.05),
    "fp16": Case("mistral", {}, FP16, 0.01),
}
ON_EVERY_CHANGE = ["gpt2", "deep-muon", "deep-bert", "fallback-flan-t5", "fp16"]
ON_EVERY_CHANGE += ["deep-lora-bf16", "deep-sinks"]
if ON_STAND_IN:
    del CASES["lstm"]  # PyTorch has no LSTM for such a device
if find_spec("transformer_engine"):
    CASES["transformer_engine"] = Case("llama2", {}, {"model.transformer_engine": True}, 0.01)


def assert_same_losses(config, expected, tolerance):
    for key in ("train_loss", "val_loss"):
        assert read_metrics(config, key) == pytest.approx(
            read_metrics(expected, key), rel=tolerance
        )


@pytest.mark.parametrize("name", nightly_except(CASES, *ON_EVERY_CHANGE))
def test_a_gpu_gives_the_cpus_losses(tiny, speech, tmp_path, caplog, name):
    case, decoding = CASES[name], KIND_TASK | {"validation_metric": "token_f1"}
    tasks = [decoding, DEEP_TASKS[1] if name.startswith("deep") else ECHO_TASK]
    tasks = READING_TASKS if case.model in READERS else tasks
    configs = []
    for device, placement in (("cpu", {}), ("gpu", ON_GPU | case.on_gpu_alone)):
        changes = GENTLE | case.settings | placement
        config = make_config(tmp_path / device, tiny(case.model), changes, tasks)
        configs.append(with_speech(config, speech) if name == "speech" else config)
        train(configs[-1])
    assert "is off, because" not in caplog.text  # a fallback would give the same losses
    assert_same_losses(configs[1], configs[0], case.tolerance)


@pytest.mark.parametrize(("name", "changes"), [("qwen3", {}), *nightly(("flan-t5", DEEP))])
def test_a_graph_gives_eager_gradients_as_microbatches_grow_and_shrink(
    tiny, tmp_path, name, changes
):
    plan, graphed = make_train_step(make_config(tmp_path, tiny(name), changes | ON_GPU))
    _, eager = make_train_step(make_config(tmp_path, tiny(name), changes | ON_GPU | EAGER))
    assert graphed.runner.model.recorder is not None
    for count, micro_rows in ((1, 1), (4, 2), (11, 11), (7, 3), (1, 1)):
        rows = plan.data.batch(count) * 3
        (loss, gradient), (expected_loss, expected) = (
            loss_and_gradient(train_step, rows[:count], micro_rows)
            for train_step in (graphed, eager)
        )
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradient, expected) < 1e-4
    assert not graphed.runner.model.recorder.has_failed


@pytest.mark.nightly
def test_a_run_under_torchrun_resumes_on_either_device(tiny, tmp_path):
    changes = DEEP | GENTLE | {"trainer.max_steps": 6}
    unbroken, on_gpu, moved = (
        make_config(tmp_path / name, tiny("flan-t5"), changes | ON_GPU)
        for name in ("unbroken", "on_gpu", "moved")
    )
    stop = {"stop_after": 3}
    with World(1) as world:
        world.run(unbroken, on_gpu | stop, on_gpu, moved | stop)
    train(moved, ["trainer.accelerator=cpu"])
    assert_same_losses(on_gpu, unbroken, 1e-4)
    assert_same_losses(moved, unbroken, 1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("mistral", BF16), ("flan-t5", DEEP), *nightly(("gpt2", {}), ("flan-t5", EAGER))],
)
def test_a_step_waits_for_the_gpu_once(tiny, tmp_path, name, changes):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes | ON_GPU))
    train_step.run(plan.data.batch(0), 1, 0.01)
    with counted_waits() as waits:
        train_step.run(plan.data.batch(0), 2, 0.01)
    assert len(waits) == 1, waits


def test_the_next_batch_is_packed_before_the_host_waits(tiny, tmp_path, monkeypatch):
    events = []

    def noting(owner, name, event):
        method = getattr(owner, name)

        def noted(*arguments):
            with counted_waits() as waits:
                result = method(*arguments)
            events.append((event, len(waits)))
            return result

        monkeypatch.setattr(owner, name, noted)

    noting(BatchRunner, "prepare", "pack")
    noting(TrainStep, "measure", "launch")
    noting(StepResult, "__init__", "read")
    train(make_config(tmp_path, tiny("gpt2"), ON_GPU | EAGER))
    step = [("launch", 0), ("pack", 0), ("read", 0)]
    assert events == [("pack", 0), *step, *step, ("launch", 0), ("read", 0)]


@pytest.mark.parametrize("changes", [*nightly({}), DEEP], ids=["shallow", "deep"])
def test_a_gpu_distils_as_the_cpu_does(tiny, tmp_path, caplog, changes):
    configs = []
    for device in ("cpu", "gpu"):
        folder = tmp_path / device
        own = {"trainer.accelerator": device, "model.data.index_mapping_dir": str(folder / "cache")}
        configs.append(taught_config(folder, tiny("llama3"), changes | own))
        train(configs[-1], ["model.optim.name=adamw", "model.optim.lr=0.01"])
    assert "is off, because" not in caplog.text
    assert_same_losses(configs[1], configs[0], 1e-3)
