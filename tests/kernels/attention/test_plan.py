import numpy as np
import torch

from megatron_ptune.kernels.attention.plan import AttentionPlan, Segment


def test_a_prefix_is_listed_once_for_all_its_rows():
    prefix = np.arange(2000)
    rows = [
        Segment(np.array([n]), np.array([2000]), np.append(prefix, 2000 + n)) for n in range(64)
    ]
    plan = AttentionPlan(rows, torch.device("cpu"))
    assert [(len(x.queries), len(x.keys)) for x in plan.shared] == [(64, 2000)]
    assert [segment.keys.tolist() for segment in plan.own] == [[2000 + n] for n in range(64)]
