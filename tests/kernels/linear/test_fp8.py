"""FP8 matmuls, on the GPU if there is one."""

import pytest
import torch

from megatron_ptune import UserError
from megatron_ptune.kernels.agreement import outcome
from megatron_ptune.kernels.linear.fp8 import Fp8Matrix, check_fp8
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.model.loading import matrices as matrix_factory
from megatron_ptune.training.check.memory import estimate_memory
from tests.support.devices import GPUS, ON_GPU, TRITON_DEVICE
from tests.support.models import write_model
from tests.support.runs import loss_and_gradient, make_config, make_train_step

pytestmark = pytest.mark.skipif(
    GPUS > 0 and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


def rounded(values, kind, dim):
    """Codes, and their scales."""
    largest = values.abs().amax(dim, keepdim=True)
    scales = (largest * (1 / torch.finfo(kind).max)).clamp(min=1e-37)
    return (values * (1 / scales)).to(kind).float(), scales


class SimulatedMatrix(FrozenMatrix):
    """The recipe, in float32 products of rounded values."""

    def __init__(self, weight):
        codes, self._scale = rounded(weight, torch.float8_e4m3fn, (0, 1))
        super().__init__(codes)

    def backward(self, gradient):
        return self._product(gradient, torch.float8_e5m2, self._weight)

    def _matmul(self, inputs, weight, bias):
        return self._product(inputs, torch.float8_e4m3fn, weight.T) + (0 if bias is None else bias)

    def _product(self, rows, kind, right):
        codes, scales = rounded(rows, kind, 1)
        return (codes @ right * scales * self._scale).bfloat16().float()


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


def test_other_rows_change_no_result():
    matrix, rows = Fp8Matrix(drawn(32, 32)), drawn(3, 32)
    among_others = torch.cat([rows, 1e4 * drawn(2, 32), torch.nan * drawn(1, 32)])
    for product in (matrix, matrix.backward):
        assert torch.equal(product(among_others)[:3], product(rows))


def test_a_pass_keeps_nothing_for_the_backward_pass():
    matrix, saved = Fp8Matrix(drawn(32, 16)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        matrix(drawn(3, 16).requires_grad_()).sum().backward()
    assert saved == []
    assert sum(x.nbytes for x in vars(matrix).values() if torch.is_tensor(x)) == 32 * 16 + 32 * 4


def test_a_wrong_product_is_refused_at_the_start(monkeypatch):
    scaled_mm = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *x, **options: 2 * scaled_mm(*x, **options))
    with pytest.raises(UserError, match=r"model\.fp8 does not work.*another result"):
        check_fp8(TRITON_DEVICE, torch.float32)


@pytest.fixture(params=["llama3", "t5"])
def step_of(request, tmp_path):
    sizes = {
        "llama3": {"hidden_size": 64, "intermediate_size": 96},
        "t5": {"d_model": 32, "d_ff": 48},
    }
    backbone = write_model(tmp_path / "backbone", request.param, **sizes[request.param])
    device = ON_GPU if GPUS else {}

    def make(fp8, graphs=True):
        changes = {"model.fp8": fp8} | ({} if graphs else {"model.cuda_graphs": False})
        return make_train_step(make_config(tmp_path, backbone, device | changes))

    return make


def test_a_step_is_that_of_the_recipe(step_of, monkeypatch):
    plan, step = step_of(fp8=True)
    loss, gradient = loss_and_gradient(step, plan.data.training.rows[:8])
    monkeypatch.setattr(matrix_factory, "Fp8Matrix", SimulatedMatrix)
    expected = loss_and_gradient(step_of(fp8=True)[1], plan.data.training.rows[:8])
    assert loss == pytest.approx(expected[0], rel=0.01)
    assert torch.cosine_similarity(gradient.flatten(), expected[1].flatten(), dim=0) > 0.95


def test_each_product_of_a_step_is_that_of_the_recipe(step_of, monkeypatch):
    errors, product = [], Fp8Matrix._product

    def compared(self, rows, kind, weight, width):
        found = product(self, rows, kind, weight, width)
        codes, scales = rounded(rows, kind, 1)
        exact = codes @ weight[:width, : rows.shape[1]].float().T * scales * self._scales[0, 0]
        errors.append((found - exact).norm() / exact.norm().clamp(min=1e-30))
        return found

    plan, step = step_of(fp8=True, graphs=False)
    monkeypatch.setattr(Fp8Matrix, "_product", compared)
    loss_and_gradient(step, plan.data.training.rows[:8])
    assert max(errors) < 2**-8  # bfloat16's rounding


def test_the_weights_shrink_as_estimated(step_of):
    held, estimates = [], []
    for plan, step in map(step_of, (False, True)):
        matrices = (getattr(x, "matrix", None) for x in step.runner.model.stage.layers.modules())
        held.append(sum(matrix._weight.nbytes for matrix in filter(None, matrices)))
        estimates.append(estimate_memory(plan, 4, on_gpu=True)[0].weights)
    assert held[1] < 0.4 * held[0]
    assert held[0] - held[1] == estimates[0] - estimates[1]
