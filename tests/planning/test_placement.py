import pytest

from megatron_ptune import UserError, load
from megatron_ptune.planning.job import read_job
from megatron_ptune.planning.planner import open_job, plan_run
from tests.support.runs import TPMLP, make_config, make_plan

TP, PP, DP = (f"model.{x}_parallel_size" for x in ("tensor_model", "pipeline_model", "data"))
SPLIT_RANK = "model.pipeline_model_parallel_split_rank"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {TP: 3, "trainer.devices": 3},
            r"(?s)TP=3 must divide.*4 attention heads.*tensor_model_parallel_size=2",
        ),
        ({PP: 6, "trainer.devices": 6}, r"(?s)5 layers.*PP=6.*pipeline_model_parallel_size=5"),
        (
            {PP: 4, "trainer.devices": 4, SPLIT_RANK: 1},
            r"(?s)3 encoder and 2 decoder.*split_rank=2",
        ),
        ({SPLIT_RANK: 1}, "split_rank=null"),
    ],
)
def test_an_impossible_split_gives_the_numbers_and_a_remedy(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        make_plan(make_config(tmp_path, tiny("t5"), changes))


def test_a_layout_that_misses_the_ranks_names_the_overrides_that_fit(tiny, tmp_path):
    with pytest.raises(UserError) as raised:
        make_plan(make_config(tmp_path, tiny("gpt2"), {"trainer.devices": 2}))
    assert str(raised.value).splitlines() == [
        "The world size is 2, but TP×PP×DP = 1×1×1 needs 1. This would work:",
        "  trainer.devices=1",
        "or, on 2 ranks:",
        "  model.data_parallel_size=2 trainer.devices=2",
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {TP: 3},
        {TP: 3, PP: 7, DP: 2},
        {TP: 8, DP: "auto", "trainer.devices": 6},
        {TP: 3, DP: "auto", "trainer.devices": 6},
        {TP: 3, "trainer.devices": 6},
        {PP: 2, "trainer.devices": 3},
        {PP: 4, SPLIT_RANK: 1, "trainer.devices": 2},
        {PP: 2, SPLIT_RANK: 1},
        {TP: 2, DP: 600},
        TPMLP | {TP: 4, "model.p_tuning.encoder_hidden": 6},
        TPMLP | {TP: 3, "model.p_tuning.encoder_hidden": 9, "trainer.devices": 3},
    ],
    ids=str,
)
def test_every_suggested_layout_is_accepted(tiny, tmp_path, changes):
    config = make_config(tmp_path, tiny("t5"), changes)
    with pytest.raises(UserError, match="This would work") as raised:
        make_plan(config)
    ranks = []
    for suggestion in str(raised.value).splitlines()[1::2]:
        job = read_job(config, suggestion.split())
        ranks.append(plan_run(job, *open_job(job)).placement.layout.world_size)
    assert changes.get("trainer.devices", 1) in ranks


def test_a_suggestion_for_fewer_nodes_drops_their_count(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"num_nodes=null .*under torchrun, with 1 rank"):
        make_plan(make_config(tmp_path, tiny("gpt2"), {"trainer.num_nodes": 2}))


def test_a_launchers_ranks_are_not_suggested_as_devices(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2048")
    config = make_config(tmp_path, tiny("gpt2"), {"model.global_batch_size": 2048})
    with pytest.raises(UserError, match="with 2,048 ranks") as raised:
        make_plan(config)
    job = read_job(config, str(raised.value).splitlines()[-1].partition("(")[0].split())
    assert plan_run(job, *open_job(job)).placement.layout.world_size == 2048


def test_load_does_not_suggest_that_it_start_ranks(tuned):
    with pytest.raises(UserError, match="under torchrun, with 2 ranks") as raised:
        load(tuned("gpt2"), [f"{TP}=2"])
    assert load(tuned("gpt2"), str(raised.value).splitlines()[-1].split()[:2]).tasks
