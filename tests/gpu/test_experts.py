"""Experts on one GPU, plain and quantised, beside the same on the CPU."""

from importlib.util import find_spec

import pytest
import torch

from megatron_ptune import UserError
from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.linear.grouped import grouped_matmul_waits
from megatron_ptune.model.layers.feed_forward import Experts
from megatron_ptune.model.layers.sublayer import ResidualStream
from tests.support.beside_the_cpu import (
    BF16,
    NOTICE,
    answers,
    assert_the_cpus_losses,
    loaded,
    matrix_kinds,
    waits_and_replays_of_a_step,
)
from tests.support.devices import (
    GPU,
    GPUS,
    ON_GPU,
    counted_graphs,
    counted_waits,
    needs_gpu,
    needs_stand_in,
)
from tests.support.stand_in.ledger import LAUNCHES
from tests.support.suites import nightly

pytestmark = needs_gpu

needs_graphs = pytest.mark.skipif(
    GPUS > 0 and grouped_matmul_waits(GPU, torch.bfloat16), reason="this GPU's experts wait"
)
needs_nf4 = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
INT8, NF4 = ({"model.quantization": kind} for kind in ("int8", "nf4"))
every_kind = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(INT8, id="int8"),
        *nightly(
            pytest.param({}, id="plain"),
            pytest.param(INT8 | {"model.fused_kernels": False}, id="unfused-int8"),
            pytest.param({"model.quantization": "fp8"}, id="fp8"),
            pytest.param(NF4, id="nf4", marks=needs_nf4),
        ),
    ],
)


@pytest.fixture
def backbone(tiny):
    """A token takes 3 of its 7 experts."""
    return tiny("qwen3-moe")


def experts_of(model):
    """A layer's, as a function of the hidden states, and some states for 5 tokens."""
    stage = model.predictor.model.stage
    layer = next(module for module in stage.modules() if isinstance(module, Experts))
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(5, stage.architecture.hidden_size, generator=generator).to(GPU)
    return lambda states: layer(ResidualStream(states), None).branch, hidden


@every_kind
def test_a_gpu_gives_the_cpus_losses(backbone, tmp_path, caplog, kind):
    assert_the_cpus_losses(tmp_path, backbone, kind, 1e-4)
    assert NOTICE not in caplog.text  # a fallback would give the same losses


@needs_graphs
@every_kind
def test_graphs_give_the_cpus_losses(backbone, tmp_path, caplog, kind):
    with counted_graphs() as graphs:
        assert_the_cpus_losses(tmp_path, backbone, kind, 0.05, BF16)
    assert graphs["replays"] > 0
    assert NOTICE not in caplog.text


@every_kind
def test_a_gpu_writes_the_cpus_answers(backbone, caplog, kind):
    model, expected = loaded(backbone, kind | ON_GPU), loaded(backbone, kind)
    assert answers(model) == answers(expected)
    alone = [x.generate(["a dog"], tokens_to_generate=5)[0].text for x in (model, expected)]
    assert alone[0] == alone[1]  # with fewer rows than experts
    assert NOTICE not in caplog.text


@needs_graphs
@every_kind
def test_graphs_write_the_eager_answers(backbone, caplog, kind):
    changes = kind | ON_GPU | BF16
    with counted_graphs() as graphs:
        found = answers(loaded(backbone, changes))
    assert found == answers(loaded(backbone, changes | {"model.cuda_graphs": False}))
    assert graphs["replays"] > 0
    assert NOTICE not in caplog.text


@needs_graphs
@every_kind
def test_a_step_replays_both_passes_and_waits_once(backbone, tmp_path, kind):
    assert waits_and_replays_of_a_step(tmp_path, backbone, kind | BF16) == (1, 2)


@needs_graphs
@every_kind
def test_one_token_waits_in_neither_pass(backbone, kind):
    experts, hidden = experts_of(loaded(backbone, kind | ON_GPU | BF16))
    token = hidden[:1].requires_grad_()
    with counted_waits() as waits:
        experts(token).sum().backward()
    assert waits == []


@every_kind
@pytest.mark.parametrize("filling", [0.0, torch.nan, torch.inf])
def test_padding_changes_no_other_token(backbone, kind, filling):
    experts, hidden = experts_of(loaded(backbone, kind | ON_GPU))
    padding = hidden.new_full((11, hidden.shape[1]), filling)
    found = outcome(lambda x: experts(torch.cat([x, padding]))[: len(x)], hidden)
    require_agreement("a padded layer", found, outcome(experts, hidden), 1e-5)


@needs_stand_in
def test_a_decoded_token_expands_no_int8_expert(backbone):
    experts, hidden = experts_of(loaded(backbone, INT8 | ON_GPU))
    before = LAUNCHES.copy()
    with counted_waits() as waits:
        experts(hidden[:1])
    launches = LAUNCHES - before
    assert launches["triton_byte_matmul._multiply"] == 2
    assert not launches.keys() & {"triton_expansion._expand", "_grouped_mm", "index"}
    assert waits == []


@needs_stand_in
@pytest.mark.parametrize(
    ("precision", "capability"), [(32, (9, 0)), (16, (9, 0)), ("bf16", (8, 9)), ("bf16", (12, 0))]
)
def test_experts_that_wait_get_no_graphs(backbone, monkeypatch, caplog, precision, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    changes = ON_GPU | {"trainer.precision": precision}
    model = loaded(backbone, changes)
    with counted_graphs() as graphs:
        answers(model)
    experts, hidden = experts_of(model)
    with counted_waits() as waits:
        experts(hidden)
    assert (len(waits), graphs["replays"]) == (2, 0)
    assert NOTICE not in caplog.text
    with pytest.raises(UserError, match="cannot be used with experts, except in bf16"):
        loaded(backbone, changes | {"model.cuda_graphs": True})


def test_a_kernel_that_takes_the_wrong_expert_falls_back(backbone, monkeypatch, caplog):
    from megatron_ptune.kernels.fused import byte_matrices

    right = byte_matrices.byte_matmul

    def first_for_all(inputs, codes, scales, bias, ends=None):
        ends = None if ends is None else torch.full_like(ends, len(inputs))
        return right(inputs, codes, scales, bias, ends)

    assert matrix_kinds(loaded(backbone, INT8 | ON_GPU)) == {"ByteMatrix", "ByteGroups"}
    monkeypatch.setattr(byte_matrices, "byte_matmul", first_for_all)
    model = loaded(backbone, INT8 | ON_GPU)
    assert caplog.text.count(f"The fused product of quantised weights {NOTICE}") == 1
    assert matrix_kinds(model) == {"QuantizedMatrix", "QuantizedGroups"}
    assert answers(model) == answers(loaded(backbone, INT8))
