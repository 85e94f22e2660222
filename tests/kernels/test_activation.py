from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatron_ptune.kernels.activation import activate
from megatron_ptune.kernels.norm import NormWeights, normalize

FUNCTIONS = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu_squared": lambda inputs: F.relu(inputs) ** 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def assert_same_values_and_gradients(ours, theirs):
    generator = torch.Generator().manual_seed(0)
    inputs = (
        torch.randn(7, 32, generator=generator) * torch.logspace(-2, 2, 7)[:, None]
    ).requires_grad_()
    outputs = ours(inputs), theirs(inputs)
    gradient = torch.randn(outputs[0].shape, generator=generator)
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)
    gradients = (torch.autograd.grad(y, inputs, gradient) for y in outputs)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_equal_pytorchs(name):
    function = FUNCTIONS[name]
    assert_same_values_and_gradients(lambda x: activate(x, name, False, x.dtype), function)
    assert_same_values_and_gradients(
        lambda x: activate(x, name, True, x.dtype), lambda x: function(x[:, :16]) * x[:, 16:]
    )


def test_rms_norm_equals_pytorchs():
    weight = torch.linspace(-2, 2, 32)
    assert_same_values_and_gradients(
        lambda x: normalize(x, NormWeights(weight, None, 1e-6)),
        lambda x: F.rms_norm(x, [32], weight, 1e-6),
    )
