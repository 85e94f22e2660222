import pytest

from megatron_ptune.backbones.attention import dispatch
from tests.support.oracles import assert_loss_and_gradient_equal_peft


@pytest.mark.parametrize("handicap", [0, 1000], ids=["folded", "unfolded"])
def test_both_forms_of_cross_attention_equal_peft(tiny, tmp_path, monkeypatch, handicap):
    monkeypatch.setattr(dispatch, "_FOLDING_HANDICAP", handicap)
    assert_loss_and_gradient_equal_peft(tmp_path, tiny("flan-t5"))
