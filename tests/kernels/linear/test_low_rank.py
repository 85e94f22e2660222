"""Every form of the adapted matmul, beside each token's own merged weight."""

import pytest
import torch

from megatron_ptune.kernels.linear import low_rank
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.low_rank import Routing, Update, adapted_matmul


def problem(adapters):
    """The last adapter has no token, and no update reaches the outputs 8 to 12."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.randn(shape, generator=generator).requires_grad_()

    slots = torch.randint(max(1, adapters - 1), (13,), generator=generator)
    updates = [
        Update(drawn(adapters, rank, 16), drawn(adapters, rank, 8), slice(start, start + 8))
        for rank, start in ((8, 0), (3, 12))
    ]
    return drawn(20, 16).detach(), drawn(13, 16), updates, Routing(slots, adapters)


def merged(weight, inputs, updates, routing):
    weights = weight.repeat(len(inputs), 1, 1)
    for down, up, columns in updates:
        weights[:, columns] += up[routing.slots].mT @ down[routing.slots]
    return (weights @ inputs[:, :, None])[:, :, 0]


@pytest.mark.parametrize("adapters", [1, 6])
def test_outputs_and_gradients_are_those_of_merged_weights(adapters):
    weight, inputs, updates, routing = problem(adapters)
    ours = adapted_matmul(FrozenMatrix(weight), inputs, None, updates, routing)
    expected = merged(weight, inputs, updates, routing)
    leaves = [inputs, *(factor for update in updates for factor in update[:2])]
    gradients = [torch.autograd.grad(x.sin().sum(), leaves) for x in (ours, expected)]
    torch.testing.assert_close((ours, gradients[0]), (expected, gradients[1]), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("add", [low_rank._add_grouped, low_rank._add_looked_up])
@torch.no_grad()
def test_the_products_of_inference_agree(add):
    weight, inputs, updates, routing = problem(6)
    outputs = inputs @ weight.T
    add(outputs, inputs, updates, routing)
    torch.testing.assert_close(outputs, merged(weight, inputs, updates, routing))


def test_an_adapter_that_overflows_spoils_no_other():
    weight, inputs, updates, routing = problem(6)
    expected = merged(weight, inputs, updates, routing)
    with torch.no_grad():
        updates[0].down[-1] = 1e38
    ours = adapted_matmul(FrozenMatrix(weight), inputs, None, updates, routing)
    torch.testing.assert_close(ours, expected)
