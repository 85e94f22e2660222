import pytest

from megatron_ptune import UserError
from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.planning.placement import check_split
from megatron_ptune.specs.layout import Layout
from tests.support.runs import make_config, make_plan


@pytest.mark.parametrize(
    ("layout", "split_rank", "message"),
    [
        (Layout(tensor=3), None, r"(?s)4 attention heads.*TP=3.*tensor_model_parallel_size=2"),
        (Layout(pipeline=6), None, r"(?s)5 layers.*PP=6.*pipeline_model_parallel_size=5"),
        (Layout(pipeline=4), 1, r"(?s)3 encoder and 2 decoder.*split_rank=2"),
        (Layout(), 1, "split_rank=null"),
    ],
)
def test_an_impossible_split_gives_the_numbers_and_a_remedy(tiny, layout, split_rank, message):
    t5 = open_backbone(str(tiny("t5")), None).architecture
    with pytest.raises(UserError, match=message):
        check_split(t5, layout, split_rank)


def test_a_layout_that_misses_the_ranks_names_the_overrides_that_fit(tiny, tmp_path):
    with pytest.raises(UserError) as raised:
        make_plan(make_config(tmp_path, tiny("gpt2"), {"trainer.devices": 2}))
    assert str(raised.value).splitlines() == [
        "The world size is 2, but TP×PP×DP = 1×1×1 needs 1. This would work:",
        "  trainer.devices=1",
        "or, on 2 ranks:",
        "  model.data_parallel_size=2 trainer.devices=2",
    ]
