from types import SimpleNamespace

import pytest
import torch

from megatron_ptune.kernels.budgets import INPUT_DIRECTIONS, OUTPUT_DIRECTIONS
from megatron_ptune.model.prompts.whitening import (
    output_shrinking,
    shrinking_for,
    with_whitened_inputs,
    with_whitened_outputs,
)
from megatron_ptune.parallel.group import Group


def inputs_with(strengths, width=200, tokens=500):
    generator = torch.Generator().manual_seed(1)
    left, right = (
        torch.linalg.qr(torch.randn(size, len(strengths), generator=generator)).Q
        for size in (tokens, width)
    )
    return left * strengths @ right.T


def strengths_after_whitening(inputs):
    shrinking = shrinking_for(inputs, INPUT_DIRECTIONS)
    return torch.linalg.svdvals(with_whitened_inputs(inputs[None], shrinking[None])[0])


def gradients_strengths_after_whitening(strengths):
    """Those of eight gradients of a B of rank 16, side by side."""
    world = SimpleNamespace(device="cpu", data=Group.alone(), tensor=Group.alone())
    gradients = inputs_with(strengths, tokens=8 * 16).T
    shrinking = output_shrinking(gradients.split(16, dim=1), world)
    return torch.linalg.svdvals(with_whitened_outputs(gradients[None], shrinking[None])[0])


def test_the_strongest_directions_become_as_weak_as_the_last_of_them():
    """The first is as far above the rest as a Llama's first token is."""
    strengths = 100 / torch.arange(1.0, 201)
    strengths[0] = 5000
    expected = strengths.clamp(max=strengths[INPUT_DIRECTIONS - 1])
    assert strengths_after_whitening(inputs_with(strengths)) == pytest.approx(expected, rel=0.05)


def test_inputs_with_few_directions_keep_the_weakest_that_they_have():
    """T5's decoder may see no more than a few labels' tokens."""
    found = strengths_after_whitening(inputs_with(torch.tensor([9.0, 5.0, 2.0])))
    assert found[:3] == pytest.approx([2.0] * 3, rel=1e-3)


def test_a_gradients_strongest_directions_become_as_weak_as_the_last_of_them():
    strengths = torch.arange(1.0, 129) ** -0.9
    expected = strengths.clamp(max=strengths[OUTPUT_DIRECTIONS - 1])
    assert gradients_strengths_after_whitening(strengths) == pytest.approx(expected, rel=0.05)


def test_a_gradients_only_useful_direction_is_not_shrunk_to_its_noise():
    found = gradients_strengths_after_whitening(torch.tensor([32.0, *[0.001] * 50]))
    assert found[:2] == pytest.approx([1.0, 0.001], rel=0.01)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_inputs_that_show_nothing_are_left_as_they_are(value):
    assert not shrinking_for(torch.full((3, 10), value), INPUT_DIRECTIONS).any()
