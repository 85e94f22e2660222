"""A sweep on several ranks, beside one process."""

import json

import pytest

from megatron_ptune import sweep
from tests.support.devices import accelerator_for
from tests.support.processes import PTUNE, run
from tests.support.runs import DEEP_LORA, make_config, read_metrics, run_folder, write_config

RATES = "model.optim.adapter_lr=0.001,1e6,0.01"
CHANGES = DEEP_LORA | {
    "trainer.max_steps": 16,
    "trainer.max_skipped_steps": 1,
    "model.optim.weight_decay": 1,
}


def assert_equals_one_process(config, alone):
    sweep(alone, [RATES])
    ours, theirs = (json.loads((run_folder(x) / "sweep.json").read_text()) for x in (config, alone))
    for one, other in zip(ours["candidates"], theirs["candidates"], strict=True):
        assert one["is_out"] == other["is_out"]
        if "1e6" not in one["overrides"][0]:
            assert dict(one["scores"]) == pytest.approx(dict(other["scores"]), rel=1e-3)
    expected = read_metrics(alone, "train_loss")
    assert read_metrics(config, "train_loss") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("split", ["tensor_model", "pipeline_model", "data"])
def test_every_layout_finds_the_same_winner(world, tiny, tmp_path, split):
    layout = {f"model.{split}_parallel_size": 2, "trainer.accelerator": accelerator_for(2)}
    config = make_config(tmp_path / "split", tiny("gpt2"), CHANGES | layout)
    world(2).run(config | {"sweep": [RATES]})
    assert_equals_one_process(config, make_config(tmp_path / "alone", tiny("gpt2"), CHANGES))


@pytest.mark.nightly
def test_the_command_starts_its_own_ranks(tiny, tmp_path):
    layout = {"model.data_parallel_size": 2, "trainer.devices": 2}
    config = make_config(tmp_path / "split", tiny("gpt2"), CHANGES | layout)
    result = run([*PTUNE, "sweep", "--config", write_config(tmp_path, config), RATES])
    assert result.returncode == 0, result.stderr
    assert_equals_one_process(config, make_config(tmp_path / "alone", tiny("gpt2"), CHANGES))
