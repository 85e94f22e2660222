from unittest.mock import patch

import pytest
import torch
from hypothesis import given

from megatron_ptune.kernels.attention import dense, tiled, tiles
from megatron_ptune.kernels.attention.plan import AttentionPlan
from tests.support.attention import cases


def assert_matches_dense_attention(case):
    plan = AttentionPlan(case.segments, torch.device("cpu"))
    case.assert_matches(tiled.TiledAttention(plan, case.masking))


@pytest.mark.parametrize("side", [12, tiles.SIDE])
@given(cases())
def test_tiles_of_any_size_give_dense_attention(side, case):
    with patch.object(tiles, "SIDE", side), patch.object(tiled, "KEPT_MASK_SIZE", 500):
        assert_matches_dense_attention(case)


@given(cases())
def test_a_gpus_matmuls_give_dense_attention(case):
    forms = {"attend": dense.attend_by_matmul, "attend_backward": dense.attend_by_matmul_backward}
    with patch.multiple(dense, **forms), patch.object(tiles, "SIDE", 24):
        assert_matches_dense_attention(case)
