"""FP8 matmuls, on the GPU if there is one."""

import pytest
import torch

from megatron_ptune import UserError
from megatron_ptune.kernels.fp8 import Fp8Matrix, check_fp8
from megatron_ptune.kernels.trial import outcome
from megatron_ptune.planning.memory import estimate_memory
from tests.support.devices import GPUS, ON_GPU, TRITON_DEVICE
from tests.support.models import write_model
from tests.support.runs import loss_and_gradient, make_config, make_train_step

pytestmark = pytest.mark.skipif(
    GPUS > 0 and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(TRITON_DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64, 32), (40, 24)])
def test_a_product_and_its_gradient_are_within_the_formats_rounding(shape, dtype):
    weight, inputs = (0.02 * drawn(*shape)).to(dtype), drawn(7, shape[1]).to(dtype)
    matrix, gradient = Fp8Matrix(weight), drawn(7, shape[0]).to(dtype)
    pairs = [(matrix(inputs), inputs @ weight.T), (matrix.backward(gradient), gradient @ weight)]
    for (found, exact), rounding in zip(pairs, (2**-4, 2**-3), strict=True):
        assert (found.dtype, found.shape) == (dtype, exact.shape)
        assert (found - exact).norm() < rounding * exact.norm()


def test_no_rows_zeros_and_an_overflow_stay_what_they_are():
    matrix = Fp8Matrix(drawn(32, 16))
    assert [x.shape for x in outcome(matrix, drawn(0, 16))] == [(0, 32), (0, 16)]
    assert not matrix(0 * drawn(3, 16)).any()
    assert not matrix.backward(torch.inf * drawn(3, 32)).isfinite().any()


def test_a_pass_keeps_nothing_for_the_backward_pass():
    matrix, saved = Fp8Matrix(drawn(32, 16)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        matrix(drawn(3, 16).requires_grad_()).sum().backward()
    assert saved == []
    assert sum(x.nbytes for x in vars(matrix).values() if torch.is_tensor(x)) == 32 * 16 + 4


def test_a_wrong_product_is_refused_at_the_start(monkeypatch):
    scaled_mm = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *x, **options: 2 * scaled_mm(*x, **options))
    with pytest.raises(UserError, match=r"model\.fp8 does not work.*another result"):
        check_fp8(TRITON_DEVICE, torch.float32)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [("llama3", {"hidden_size": 64, "intermediate_size": 96}), ("t5", {"d_model": 32, "d_ff": 48})],
)
def test_a_backbone_takes_the_estimated_memory_and_keeps_its_gradient(tmp_path, model, sizes):
    backbone, steps = write_model(tmp_path / "backbone", model, **sizes), {}
    for fp8 in (False, True):
        changes = {"model.fp8": fp8} | (ON_GPU if GPUS else {})
        plan, step = make_train_step(make_config(tmp_path, backbone, changes))
        loss, gradient = loss_and_gradient(step, plan.data.training.rows[:8])
        matrices = (getattr(x, "matrix", None) for x in step.runner.model.stage.layers.modules())
        held = sum(matrix._weight.nbytes for matrix in filter(None, matrices))
        steps[fp8] = (
            loss,
            gradient.flatten(),
            held,
            estimate_memory(plan, 4, on_gpu=True)[0].weights,
        )
    losses, gradients, held, estimates = zip(*steps.values(), strict=True)
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.8
    assert held[1] < 0.4 * held[0]
    assert held[0] - held[1] == estimates[0] - estimates[1]
