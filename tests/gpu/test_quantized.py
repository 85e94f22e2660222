"""Quantised weights and FP8 matmuls on one GPU, beside the same on the CPU."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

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
    needs_gpu,
    needs_stand_in,
)
from tests.support.models import write_model
from tests.support.published import in_block_fp8
from tests.support.runs import loss_and_gradient, make_config, make_train_step
from tests.support.stand_in.ledger import LAUNCHES
from tests.support.suites import nightly

pytestmark = needs_gpu

needs_fp8 = pytest.mark.skipif(
    GPUS > 0 and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)
needs_nf4 = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
SETTINGS = {kind: {"model.quantization": kind} for kind in ("int8", "nf4", "fp8")}
SETTINGS["fp8-matmuls"] = {"model.fp8": True}
INT8, NF4 = "int8", pytest.param("nf4", marks=needs_nf4)
FP8, FP8_MATMULS = (pytest.param(name, marks=needs_fp8) for name in ("fp8", "fp8-matmuls"))
every_kind = pytest.mark.parametrize("kind", [INT8, NF4, FP8, FP8_MATMULS])
UNFUSED = {"model.fused_kernels": False}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are whole blocks of NF4, some have a bias, and its MLP's inputs are split."""
    sizes = {"hidden_size": 64, "intermediate_size": 512, "head_dim": 16}
    return write_model(tmp_path_factory.mktemp("wide"), "qwen2", **sizes)


@pytest.fixture(params=["wide", "flan-t5"])
def backbone(request, tiny, wide):
    return wide if request.param == "wide" else tiny(request.param)


@pytest.mark.parametrize("kind", [NF4, FP8, *nightly(INT8)])
def test_a_gpu_gives_the_cpus_losses(backbone, tmp_path, caplog, kind):
    assert_the_cpus_losses(tmp_path, backbone, SETTINGS[kind], 1e-4)
    assert NOTICE not in caplog.text  # a fallback would give the same losses


@needs_fp8
@pytest.mark.nightly
def test_fp8_matmuls_give_the_cpus_losses(backbone, tmp_path, caplog):
    """A last bit can move a code by an eighth, so even a CPU's move 1% with the microbatches."""
    assert_the_cpus_losses(tmp_path, backbone, SETTINGS["fp8-matmuls"], 0.05)
    assert NOTICE not in caplog.text


@needs_stand_in  # tensor cores add FP8's products in fewer bits
def test_fp8_matmuls_give_the_cpus_very_loss_before_an_update(backbone, tmp_path):
    losses = []
    for placement in (ON_GPU, {}):
        config = make_config(tmp_path, backbone, SETTINGS["fp8-matmuls"] | placement)
        plan, train_step = make_train_step(config)
        losses.append(loss_and_gradient(train_step, plan.data.batch(0))[0])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [(BF16, 0.05), *nightly(({"trainer.precision": 16, "model.native_amp_init_scale": 128}, 0.01))],
    ids=["bf16", "fp16"],
)
@pytest.mark.parametrize("kind", [INT8, *nightly(NF4)])
def test_half_precision_gives_the_cpus_losses(wide, tmp_path, caplog, kind, changes, tolerance):
    assert_the_cpus_losses(tmp_path, wide, SETTINGS[kind], tolerance, changes)
    assert NOTICE not in caplog.text


@pytest.mark.parametrize(
    "kind", [INT8, NF4, *nightly(FP8, pytest.param("fp8-matmuls", marks=needs_stand_in))]
)
def test_graphs_write_the_cpus_answers(wide, caplog, kind):
    with counted_graphs() as graphs:
        found = answers(loaded(wide, SETTINGS[kind] | ON_GPU))
    assert found == answers(loaded(wide, SETTINGS[kind]))
    assert graphs["replays"] > 0
    assert NOTICE not in caplog.text


@needs_fp8
def test_the_padding_of_a_graph_changes_no_answer_in_fp8(wide, caplog):
    changes = SETTINGS["fp8-matmuls"] | ON_GPU
    with counted_graphs() as graphs:
        found = answers(loaded(wide, changes))
    assert found == answers(loaded(wide, changes | {"model.cuda_graphs": False}))
    assert graphs["replays"] > 0
    assert NOTICE not in caplog.text


@every_kind
@pytest.mark.parametrize("changes", [{}, *nightly(UNFUSED)], ids=["fused", "unfused"])
def test_a_step_replays_both_passes_and_waits_once(wide, tmp_path, kind, changes):
    assert waits_and_replays_of_a_step(tmp_path, wide, SETTINGS[kind] | BF16 | changes) == (1, 2)


@pytest.mark.parametrize(
    ("kind", "matrix"),
    [
        ("int8", "ByteMatrix"),
        pytest.param("fp8", "ByteMatrix", marks=needs_fp8),
        pytest.param("nf4", "Nf4Matrix", marks=needs_nf4),
    ],
)
def test_the_product_is_fused_unless_that_is_turned_off(wide, kind, matrix):
    assert matrix_kinds(loaded(wide, SETTINGS[kind] | ON_GPU)) == {matrix}
    assert matrix_kinds(loaded(wide, SETTINGS[kind] | ON_GPU | UNFUSED)) == {"QuantizedMatrix"}


@pytest.mark.parametrize("name", ["qwen3-moe", "llama3"])
@pytest.mark.nightly
def test_a_published_checkpoint_stays_small_and_gives_the_cpus_results(copy_of, tmp_path, name):
    folder = in_block_fp8(copy_of(name))
    model = loaded(folder, ON_GPU)
    assert matrix_kinds(model) <= {"QuantizedMatrix", "QuantizedGroups", "ByteGroups"}
    assert answers(model) == answers(loaded(folder, {"trainer.accelerator": "cpu"}))
    assert_the_cpus_losses(tmp_path, folder, {}, 1e-4)


@needs_nf4
def test_nf4_rows_that_cut_a_block_are_expanded(tiny):
    assert matrix_kinds(loaded(tiny("qwen2"), SETTINGS["nf4"] | ON_GPU)) == {"QuantizedMatrix"}


@needs_stand_in
@pytest.mark.parametrize(("kind", "capability"), [("fp8", (8, 6)), ("int8", (7, 5))])
def test_an_older_gpu_expands_the_weights(wide, monkeypatch, caplog, kind, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    assert matrix_kinds(loaded(wide, SETTINGS[kind] | ON_GPU)) == {"QuantizedMatrix"}
    assert NOTICE not in caplog.text


_SPLIT = ["triton_byte_matmul._multiply", "triton_byte_matmul._add_splits"]
_EXPANDED = ["triton_expansion._expand", "mm"]
_QUANTIZED = ["triton_fp8._quantize", "_scaled_mm"]


@needs_stand_in
@pytest.mark.parametrize(
    ("kind", "rows", "forward", "backward"),
    [
        ("int8", 1, _SPLIT, _EXPANDED),
        *nightly(
            ("int8", 192, _SPLIT, _EXPANDED),
            ("int8", 193, _EXPANDED, _EXPANDED),
            ("fp8", 1, _SPLIT, _EXPANDED),
        ),
        pytest.param("nf4", 1, ["gemm_4bit"], ["dequantize_4bit", "mm"], marks=needs_nf4),
        ("fp8-matmuls", 1, _QUANTIZED, ["triton_fp8._transpose", *_QUANTIZED]),
    ],
)
def test_the_launches_of_a_product(tmp_path, kind, rows, forward, backward):
    backbone = write_model(tmp_path, "slim-qwen2", hidden_size=64, intermediate_size=1024)
    stage = loaded(backbone, SETTINGS[kind] | ON_GPU | BF16).predictor.model.stage
    matrix = next(x.matrix for name, x in stage.named_modules() if name.endswith("down"))
    for product, width, expected in ((matrix, 1024, forward), (matrix.backward, 64, backward)):
        given = torch.ones(rows, width, dtype=torch.bfloat16, device=GPU)
        before = LAUNCHES.copy()
        product(given)
        assert sorted((LAUNCHES - before).elements()) == sorted(expected)


@pytest.mark.parametrize(
    ("kind", "module", "name"),
    [
        ("int8", "megatron_ptune.kernels.fused.byte_matrices", "byte_matmul"),
        ("int8", "megatron_ptune.kernels.fused.byte_matrices", "expand"),
        pytest.param("nf4", "bitsandbytes", "matmul_4bit", marks=needs_nf4),
    ],
)
def test_a_wrong_kernel_falls_back(wide, monkeypatch, caplog, kind, module, name):
    right = getattr(import_module(module), name)
    monkeypatch.setattr(f"{module}.{name}", lambda *x, **options: right(*x, **options).flip(1))
    found = answers(loaded(wide, SETTINGS[kind] | ON_GPU))
    assert caplog.text.count(f"The fused product of quantised weights {NOTICE}") == 1
    assert found == answers(loaded(wide, SETTINGS[kind]))


@needs_fp8
def test_a_wrong_fp8_kernel_falls_back(wide, monkeypatch, caplog):
    from megatron_ptune.kernels.fused import triton_fp8

    wrong = replace(triton_fp8.FUSED_FP8, transpose=lambda x: x.view(x.shape[::-1]))
    monkeypatch.setattr(triton_fp8, "FUSED_FP8", wrong)
    stage = loaded(wide, SETTINGS["fp8-matmuls"] | ON_GPU).predictor.model.stage
    assert caplog.text.count(f"The fused product of quantised weights {NOTICE}") == 1
    matrix = next(x.matrix for name, x in stage.named_modules() if name.endswith("down"))
    exact = matrix.dense()
    found = matrix.backward(torch.eye(len(exact), device=GPU))
    assert (found - exact).norm() < 2**-8 * exact.norm()
