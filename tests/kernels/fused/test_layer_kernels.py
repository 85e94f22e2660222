"""Each fused kernel beside the plain one, which the families' tests hold to transformers."""

from typing import get_args

import pytest
import torch

from megatron_ptune.config.specs.architecture import Activation, DeltaNetSpec
from megatron_ptune.kernels.agreement import outcome
from megatron_ptune.kernels.cross_entropy import LogitShard
from megatron_ptune.kernels.heads import HeadNorms, Rotation
from megatron_ptune.kernels.layer_kernels import PLAIN
from megatron_ptune.kernels.norm import NormWeights
from megatron_ptune.kernels.recurrence.delta_rule import DecayWeights
from megatron_ptune.kernels.recurrence.mixing import MixerWeights, States
from megatron_ptune.parallel.group import Group
from tests.support.devices import TRITON_DEVICE, TRITON_DTYPES, runs_triton

FUSED = pytest.importorskip("megatron_ptune.kernels.fused").FUSED
pytestmark = [*runs_triton, pytest.mark.parametrize("dtype", TRITON_DTYPES, ids=str)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).to(TRITON_DEVICE)


def assert_close(found, expected, dtype):
    tolerance = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    for ours, plain in zip(found, expected, strict=True):
        scale = plain.abs().max().item()
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance * scale)


def assert_like_plain(call, dtype, *inputs):
    """In outputs and gradients. Both get the plain outputs' gradient, so no error is magnified."""
    results = []
    for kernels in (PLAIN, FUSED):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = call(kernels, *leaves)
        gradients = [x.detach().mul(3).sin() for x in (results[0] if results else outputs)]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, gradients[: len(outputs)])])
    assert_close(results[1], results[0], dtype)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("used", [slice(2), slice(1), slice(1, 2)], ids=["both", "sum", "norm"])
def test_add_norm(dtype, has_bias, used):
    norm = NormWeights(random(600), random(600) if has_bias else None, 1e-2)
    hidden = (1 + random(5, 600)) * torch.logspace(-2, 2, 5, device=TRITON_DEVICE)[:, None]
    branch = (hidden * random(5, 600)).to(dtype)
    assert_like_plain(lambda k, x, y: k.add_norm(x, y, norm, dtype)[used], dtype, hidden, branch)
    assert_like_plain(lambda k, x: k.add_norm(x, None, norm, dtype)[used], dtype, hidden)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", get_args(Activation))
def test_activate(dtype, name, gated):
    inputs = (3 * random(3, 2200)).to(dtype)
    assert_like_plain(lambda k, x: [k.activate(x, name, gated, dtype)], dtype, inputs)


def test_an_activation_can_be_wider_than_its_inputs(dtype):
    inputs = torch.full((1, 8), 512, dtype=dtype, device=TRITON_DEVICE)
    outputs, _ = outcome(lambda x: FUSED.activate(x, "gelu_tanh", True, torch.float32), inputs)
    assert outputs.tolist() == [[512**2] * 4]


@pytest.mark.parametrize(("has_norms", "rotated"), [(False, 24), (False, 8), (True, 24), (True, 0)])
def test_split_heads(dtype, has_norms, rotated):
    norms = HeadNorms(*(NormWeights(random(24), None, 1e-2) for _ in "qk")) if has_norms else None
    positions = torch.tensor([0, 7, 300], device=TRITON_DEVICE)
    rotation = Rotation(random(rotated // 2), positions) if rotated else None
    projected = random(3, 15 + 2 * 3, 24).to(dtype)
    assert_like_plain(lambda k, x: k.split_heads(x, 3, norms, rotation), dtype, projected)


@pytest.mark.parametrize("has_bias", [False, True])
def test_cross_entropy(dtype, has_bias):
    shard = LogitShard(9001, 8998, Group.alone(), random(9001) if has_bias else None)
    products = (10 * random(4, 9001)).to(dtype)
    labels = torch.tensor([5, 0, 4096, 8997, 4095], device=TRITON_DEVICE)[1:]
    found, expected = (k.cross_entropy(products.clone(), labels, shard) for k in (FUSED, PLAIN))
    assert_close(found, expected, dtype)


@pytest.mark.parametrize("sizes", [(2, 4, 128, 128, 4), (3, 3, 5, 12, 3)], ids=str)
def test_mix_step(dtype, sizes):
    """Over several tokens, with padding, and with a token that leaves its state alone."""
    names = "key_heads", "value_heads", "key_size", "value_size", "kernel_size"
    spec = DeltaNetSpec(**dict(zip(names, sizes, strict=True)), activation="silu", output_norm=None)
    heads, size = spec.value_heads, spec.value_size
    # The first head decays slowly at a high rate.
    decay = DecayWeights(random(heads), random(heads))
    decay.log_rate[0], decay.bias[0] = 9, -13
    kernel = random(spec.kernel_size, *spec.history_shape[1:])
    weights = MixerWeights(spec, kernel, decay, NormWeights(random(size), None, 1e-2))
    start = random(5, heads, spec.key_size, size), random(5, *spec.history_shape)
    for states in start:
        states[0] = 0
    slots = torch.tensor([[4, 1, 3, 0, 0], [4, 1, 0, 0, 0]], device=TRITON_DEVICE)
    steps = random(4, 5, spec.channels + heads * (size + 2)).to(dtype)

    held = [States(*(x.clone() for x in start)) for _ in range(2)]
    for projected in steps:
        pairs = zip((FUSED, PLAIN), held, strict=True)
        assert_close(*([k.mix_step(projected, weights, x, *slots)] for k, x in pairs), dtype)
    assert_close(*held, torch.float32)
    for found, before in zip(held[0], start, strict=True):
        assert torch.equal(found[[0, 2, 3]], before[[0, 2, 3]])
