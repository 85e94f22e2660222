from collections import Counter

import pytest
import torch
import transformers

from megatron_ptune.inference.sampling import SamplingState, filtered_probabilities, next_tokens
from megatron_ptune.specs.sampling_params import SamplingParams


def test_temperature_top_k_and_top_p_equal_transformers():
    logits = 3 * torch.randn(5, 200, generator=torch.Generator().manual_seed(0))
    expected = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.8),
        ]
    )(None, logits.clone()).softmax(1)
    params = SamplingParams(max_tokens=1, temperature=0.7, top_k=20, top_p=0.8)
    ours = filtered_probabilities(logits, params)
    torch.testing.assert_close(ours / ours.sum(1, keepdim=True), expected)


def test_samples_follow_the_distribution():
    logits = torch.tensor([[0.6, 0.3, 0.1, 0.0]]).log().repeat(4000, 1)
    params = SamplingParams(max_tokens=1, temperature=1.0)
    state = SamplingState(params, [], (), torch.Generator().manual_seed(0))
    counts = Counter(next_tokens(logits, [state] * 4000).tolist())
    assert [counts[id_] / 4000 for id_ in range(4)] == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.03)
