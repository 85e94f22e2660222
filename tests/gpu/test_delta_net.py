"""Gated DeltaNet on one GPU, with flash-linear-attention and without, beside the CPU."""

import logging
import sys
from collections import Counter
from functools import wraps
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from megatron_ptune import load, train
from megatron_ptune.kernels.recurrence.delta_rule import DeltaRules
from megatron_ptune.kernels.recurrence.linear_attention import LIBRARY, is_installed
from megatron_ptune.model.kernel_selection import choose_delta_rules
from megatron_ptune.model.layers.delta_net import DeltaNet
from tests.support.devices import GPU, ON_GPU, counted_waits, needs_gpu, needs_stand_in
from tests.support.models import write_model
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    loss_and_gradient,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    relative_error,
    write_rows,
)
from tests.support.stand_in.ledger import LAUNCHES
from tests.support.suites import nightly

# The library tunes its kernels when it first meets a shape and a precision.
pytestmark = [needs_gpu, pytest.mark.timeout(900)]
needs_library = pytest.mark.skipif(not is_installed(), reason=f"needs {LIBRARY}")

CHUNKS, RECURRENT = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
RECURRENT_LAYERS = 3
BF16 = {"trainer.precision": "bf16"}
RECOMPUTE = {"model.activations_checkpoint_granularity": "full"}
CHOICES = "model.task_templates.0.choices=[fruit, fruit tool, fruit animal, tool]"
# Some rows are longer than a chunk, and share more than their task's template.
ROWS = [
    row | {"text": "so very " * 10 * (number % 3 > 0) + row["text"]}
    for number, row in enumerate(records(7, ["kind", "echo"]))
]


@pytest.fixture
def replace_kernel(monkeypatch):
    """`replace_kernel(name, call)` puts `call(kernel, **arguments)` in that kernel's place."""

    def replace(name, call):
        library = import_module("fla.ops.gated_delta_rule")
        kernel = getattr(library, name)
        monkeypatch.setattr(library, name, wraps(kernel)(lambda **x: call(kernel, **x)))

    return replace


@pytest.fixture
def calls(replace_kernel):
    """How often each of the library's kernels has been called."""
    counts = Counter()
    for name in (CHUNKS, RECURRENT):

        def counted(kernel, name=name, **arguments):
            counts[name] += 1
            return kernel(**arguments)

        replace_kernel(name, counted)
    return counts


@pytest.fixture(params=[pytest.param("library", marks=needs_library), "plain"])
def either_path(request, monkeypatch, caplog):
    if request.param == "plain":
        monkeypatch.setitem(sys.modules, "fla", None)
    yield
    assert not [x.message for x in caplog.get_records("call") if "is off, because" in x.message]


def on(device, archive, *overrides):
    return load(archive, [f"trainer.accelerator={device}", "trainer.precision=32", *overrides])


def long_config(folder, backbone, changes):
    tasks = DEEP_TASKS if DEEP.items() <= changes.items() else [KIND_TASK, ECHO_TASK]
    config = make_config(folder, backbone, changes, tasks)
    write_rows(folder / "train.jsonl", ROWS)
    return config


def assert_same_answers(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def assert_trains_as_the_cpu(tiny, folder, changes, on_gpu=ON_GPU, tolerance=1e-4):
    configs = [
        long_config(
            folder / name,
            tiny("qwen3_5"),
            changes | more | {"model.optim": {"name": "adamw", "lr": 0.01}},
        )
        for name, more in (("cpu", {}), ("gpu", on_gpu))
    ]
    for config in configs:
        train(config)
    for key in ("train_loss", "val_loss"):
        expected, found = (read_metrics(config, key) for config in configs)
        assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("changes", [*nightly({}), DEEP], ids=["shallow", "deep"])
def test_training_gives_the_cpus_losses(tiny, tmp_path, either_path, changes):
    assert_trains_as_the_cpu(tiny, tmp_path, changes)


@pytest.mark.nightly
def test_training_in_bf16_stays_near_the_cpus_losses(tiny, tmp_path, either_path):
    assert_trains_as_the_cpu(tiny, tmp_path, DEEP, ON_GPU | BF16, tolerance=0.05)


def gradient_of(config):
    """Of all the prompts' parts, recurrent states included."""
    plan, train_step = make_train_step(config)
    prompts = train_step.table(step=1).as_leaves()
    train_step.runner.backward(plan.data.training.rows[:4], prompts)
    return torch.cat([x.grad.flatten() for x in prompts.tensors]).cpu()


@pytest.mark.parametrize(
    "changes", [*nightly({}, DEEP), DEEP | RECOMPUTE], ids=["shallow", "deep", "again"]
)
def test_a_step_has_the_cpus_gradient(tiny, tmp_path, either_path, changes):
    found, expected = (
        gradient_of(long_config(tmp_path, tiny("qwen3_5"), changes | more)) for more in (ON_GPU, {})
    )
    assert relative_error(found, expected) < 1e-4


@pytest.mark.nightly
def test_half_precision_stays_near_the_cpus_gradient(tmp_path, either_path):
    """On heads of the published size. The tiny model's, of 5 numbers, magnify all rounding."""
    (tmp_path / "model").mkdir()
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    backbone = write_model(tmp_path / "model", "qwen3_5", **sizes)
    found, expected = (
        gradient_of(long_config(tmp_path, backbone, DEEP | more))
        for more in (ON_GPU | {"trainer.precision": 16}, {})
    )
    assert relative_error(found, expected) < 0.05


@pytest.mark.parametrize("name", ["deep-qwen3_5", *nightly("qwen3_5")])
@pytest.mark.parametrize(
    ("overrides", "options"),
    [([], {"max_batch_size": 3}), ([], {"max_batch_tokens": 70}), ([CHOICES], {})],
    ids=["decoding", "chunked-prefill", "choices"],
)
def test_answers_are_the_cpus(tuned, either_path, name, overrides, options):
    models = [on(device, tuned(name), *overrides) for device in ("gpu", "cpu")]
    options = options | {"compute_logprob": True, "tokens_to_generate": 4}
    assert_same_answers(*(model.generate(ROWS, **options) for model in models))
    assert models[0].predictor.runner.manager.reused_tokens > 0


@needs_library
def test_training_calls_the_library_once_for_each_level(tiny, tmp_path, calls):
    plan, train_step = make_train_step(make_config(tmp_path, tiny("qwen3_5"), ON_GPU))
    calls.clear()
    loss_and_gradient(train_step, plan.data.batch(0))
    # The shared prefix and the rows, in the forward pass and again before the backward pass.
    assert calls == {CHUNKS: 2 * 2 * RECURRENT_LAYERS}


@needs_library
def test_a_long_prefill_takes_chunks_and_a_short_one_goes_token_by_token(tuned, calls):
    model = on("gpu", tuned("qwen3_5"))
    calls.clear()
    model.generate(ROWS[2:3], tokens_to_generate=4, min_tokens_to_generate=4)
    assert calls == {CHUNKS: RECURRENT_LAYERS}
    model.generate([ROWS[0] | {"taskname": "kind", "text": "a"}])
    assert calls[RECURRENT]


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("options", [{"compute_logprob": True}, {"num_beams": 3}], ids=str)
@pytest.mark.nightly
def test_decoding_replays_graphs_as_the_states_grow(tuned, caplog, monkeypatch, fused, options):
    """A capture and its check repeat a step, which must advance each state only once."""
    monkeypatch.setitem(sys.modules, "fla", None)
    gpu = on("gpu", tuned("deep-qwen3_5"), f"model.fused_kernels={fused}")
    cpu, passes = on("cpu", tuned("deep-qwen3_5")), []
    gpu.predictor.model.stage.register_forward_hook(lambda *_: passes.append(1))
    options = options | {"tokens_to_generate": 12, "min_tokens_to_generate": 12}
    for rows in (ROWS[:1], ROWS[1:4], ROWS[:1]):
        passes.clear()
        assert_same_answers(gpu.generate(rows, **options), cpu.generate(rows, **options))
        assert len(passes) <= 4
    assert "is off, because" not in caplog.text


def test_a_preallocated_cache_keeps_its_graphs_as_snapshots_gather(tuned):
    model = on("gpu", tuned("qwen3_5"))
    runner = model.predictor.runner
    runner.preallocate(20_000, 8, 256)
    capacity = runner.manager.states.cache.capacity
    for row in ROWS:
        model.generate([row], tokens_to_generate=3, min_tokens_to_generate=3)
    assert 1 < runner.manager.states.cache.slots_in_use <= capacity
    assert runner.manager.states.cache.capacity == capacity


@needs_library
@pytest.mark.parametrize("wanted", [None, False])
def test_the_start_up_line_names_the_library_unless_it_is_turned_off(
    tiny, tmp_path, caplog, calls, wanted
):
    caplog.set_level(logging.INFO, "megatron_ptune")
    changes = ON_GPU | {"model.fused_kernels": wanted, "trainer.max_steps": 1}
    train(make_config(tmp_path, tiny("qwen3_5"), changes))
    assert (f", {LIBRARY}, " in caplog.text) == bool(calls) == (wanted is None)


@needs_library
@pytest.mark.parametrize("name", [CHUNKS, RECURRENT])
def test_a_wrong_kernel_falls_back(tuned, caplog, replace_kernel, name):
    def wrong(kernel, **arguments):
        return kernel(**arguments | {"initial_state": 0.5 * arguments["initial_state"]})

    replace_kernel(name, wrong)
    models = [on(device, tuned("qwen3_5")) for device in ("gpu", "cpu")]
    assert f"{LIBRARY} is off, because" in caplog.text
    assert "the delta rule gave another result" in caplog.text
    assert_same_answers(*(x.generate(ROWS[:3], compute_logprob=True) for x in models))


def refusing(kernel, **arguments):
    """Before the backward pass, since an exception within one aborts the stand-in."""
    if arguments["q"].requires_grad:
        raise RuntimeError("This Triton gives wrong gradients on this GPU.")
    return kernel(**arguments)


def without_the_states_gradient(kernel, *, initial_state, **arguments):
    return kernel(initial_state=initial_state.detach() + 0 * initial_state, **arguments)


@needs_library
@pytest.mark.parametrize("fault", [without_the_states_gradient, refusing])
@pytest.mark.nightly
def test_a_failed_backward_pass_costs_only_training_the_library(
    tiny, tuned, tmp_path, caplog, calls, replace_kernel, fault
):
    caplog.set_level(logging.INFO, "megatron_ptune")
    replace_kernel(CHUNKS, fault)
    assert_trains_as_the_cpu(tiny, tmp_path, DEEP)
    assert caplog.text.count(f"{LIBRARY}'s backward pass is off, because") == 1
    assert f"{LIBRARY} for validation" in caplog.text

    caplog.clear()
    model = on("gpu", tuned("qwen3_5"))
    calls.clear()
    model.generate(ROWS[2:3])
    assert calls[CHUNKS]
    assert "is off, because" not in caplog.text


@pytest.mark.parametrize("is_here", [pytest.param(True, marks=needs_library), False])
def test_no_rank_uses_a_library_that_one_lacks(tiny, tmp_path, caplog, monkeypatch, is_here):
    if not is_here:
        for name in ("fla", "fla.ops.gated_delta_rule"):
            monkeypatch.setitem(sys.modules, name, None)
    # The other rank says whether it has the library, and then why its check failed.
    answers = iter([not is_here, "ModuleNotFoundError" if is_here else None])
    ranks = SimpleNamespace(rank=0, all_gather_object=lambda own: [own, next(answers)])
    world = SimpleNamespace(device=GPU, everyone=ranks, tensor=SimpleNamespace(size=2))
    architecture = make_plan(make_config(tmp_path, tiny("qwen3_5"))).backbone.architecture
    assert choose_delta_rules(None, architecture, world, torch.float32, trains=True) == DeltaRules()
    assert f"{LIBRARY} is off, because its check failed here (ModuleNotFound" in caplog.text


@needs_library
def test_a_release_that_would_wait_for_the_gpu_is_not_used(tuned, caplog, monkeypatch):
    library = import_module("fla.ops.gated_delta_rule")
    kernel = getattr(library, CHUNKS)
    monkeypatch.setattr(library, CHUNKS, lambda **arguments: kernel(**arguments))
    on("gpu", tuned("qwen3_5"))
    assert "fla-core 0.6 or later is needed" in caplog.text


@pytest.mark.parametrize("changes", [{}, DEEP | BF16], ids=["shallow", "deep-bf16"])
@pytest.mark.nightly
def test_a_step_waits_for_the_gpu_once(tiny, tmp_path, either_path, changes):
    plan, train_step = make_train_step(long_config(tmp_path, tiny("qwen3_5"), changes | ON_GPU))
    train_step.run(plan.data.batch(0), 1, 0.01)
    with counted_waits() as waits:
        train_step.run(plan.data.batch(1), 2, 0.01)
    assert len(waits) == 1, waits


def launches_of_a_layer(stage):
    """A list that gets the launches of each forward pass of the second recurrent sublayer."""
    counts, layer = [], [x for x in stage.modules() if isinstance(x, DeltaNet)][1]
    layer.register_forward_pre_hook(lambda *_: counts.append(LAUNCHES.total()))
    layer.register_forward_hook(lambda *_: counts.append(LAUNCHES.total() - counts.pop()))
    return counts


@needs_stand_in
def test_a_layers_launches_in_decoding(tuned):
    model = on("gpu", tuned("qwen3_5"), "trainer.precision=bf16")
    counts = launches_of_a_layer(model.predictor.model.stage)
    model.generate(ROWS[:4], tokens_to_generate=4, min_tokens_to_generate=4)
    assert counts[-1] == 4  # the norm, the two projections, and what lies between them


@needs_stand_in
@pytest.mark.nightly
def test_longer_rows_take_no_more_launches_to_train(tiny, tmp_path):
    totals = []
    for length in (1, 11):
        config = make_config(tmp_path / str(length), tiny("qwen3_5"), ON_GPU | BF16)
        rows = [row | {"text": row["text"] + " so very" * length} for row in records(4)]
        write_rows(tmp_path / str(length) / "train.jsonl", rows)
        plan, train_step = make_train_step(config)
        counts = launches_of_a_layer(train_step.runner.model.stage)
        loss_and_gradient(train_step, plan.data.batch(0))
        before = LAUNCHES.total()
        loss_and_gradient(train_step, plan.data.batch(0))
        totals.append(LAUNCHES.total() - before)
        assert counts[-1] <= 35
    assert totals[0] == totals[1]
