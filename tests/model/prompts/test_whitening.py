import pytest
import torch

from megatron_ptune.kernels.budgets import DIRECTIONS
from megatron_ptune.model.prompts.whitening import shrinking_for, whitened


def inputs_with(strengths, width=200, tokens=500):
    generator = torch.Generator().manual_seed(1)
    left, right = (
        torch.linalg.qr(torch.randn(size, len(strengths), generator=generator)).Q
        for size in (tokens, width)
    )
    return left * strengths @ right.T


def strengths_after_whitening(inputs):
    return torch.linalg.svdvals(whitened(inputs[None], shrinking_for(inputs)[None])[0])


def test_the_strongest_directions_become_as_weak_as_the_last_of_them():
    """The first is as far above the rest as a Llama's first token is."""
    strengths = 100 / torch.arange(1.0, 201)
    strengths[0] = 5000
    expected = strengths.clamp(max=strengths[DIRECTIONS - 1])
    assert strengths_after_whitening(inputs_with(strengths)) == pytest.approx(expected, rel=0.05)


def test_inputs_with_few_directions_keep_the_weakest_that_they_have():
    """T5's decoder may see no more than a few labels' tokens."""
    found = strengths_after_whitening(inputs_with(torch.tensor([9.0, 5.0, 2.0])))
    assert found[:3] == pytest.approx([2.0] * 3, rel=1e-3)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_inputs_that_show_nothing_are_left_as_they_are(value):
    assert not shrinking_for(torch.full((3, 10), value)).any()
