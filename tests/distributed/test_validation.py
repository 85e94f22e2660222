"""Validation on each rank's own parts of the prompts."""

import pytest

from tests.support.runs import DEEP, make_config, run_folder
from tests.support.validation import VALIDATED, WRITING_TASK, assert_as_if_loaded


@pytest.mark.parametrize(("name", "axis"), [("mistral", "tensor"), ("flan-t5", "pipeline")])
def test_two_ranks_validate_as_one_process_evaluates(world, tiny, tmp_path, name, axis):
    layout = {"trainer.devices": 2, f"model.{axis}_model_parallel_size": 2}
    config = make_config(tmp_path, tiny(name), VALIDATED | DEEP | layout, [WRITING_TASK])
    world(2).run(config)
    assert_as_if_loaded(config, run_folder(config))


def test_a_callback_on_one_rank_stops_them_all(world, tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), {"model.data_parallel_size": 2})
    assert "stopped by a callback after step 0" in world(2).run(config | {"last_rank_stops": True})
