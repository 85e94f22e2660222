"""A GPU's default precision on each kind of layout. `make gpu-check` runs these too."""

import pytest

from megatron_ptune import train
from tests.support.devices import on_device
from tests.support.parity import COMMON, LAYOUT_KEYS
from tests.support.runs import make_config, read_metrics
from tests.support.suites import nightly_except

# bf16 keeps 8 bits, and each layout rounds its sums in other places.
TOLERANCES = {"train_loss": 0.01, "val_loss": 0.01, "grad_norm": 0.1}


# The ranks must take the same mean out of GPT-2's head.
CASES = [*(("llama3", key) for key in LAYOUT_KEYS), ("gpt2", "tensor_model_parallel_size")]


@pytest.mark.parametrize(("backbone", "key"), nightly_except(CASES, CASES[0]))
def test_two_ranks_give_the_answer_of_one(world, tiny, tmp_path, backbone, key):
    changes = COMMON | on_device(2) | {"trainer.precision": "bf16", "model.micro_batch_size": 2}
    alone = make_config(tmp_path / "alone", tiny(backbone), changes)
    split = make_config(tmp_path / "split", tiny(backbone), changes | {f"model.{key}": 2})
    assert "is off" not in world(2).run(split)  # no kernel fell back
    train(alone)
    for name, tolerance in TOLERANCES.items():
        assert read_metrics(split, name) == pytest.approx(read_metrics(alone, name), rel=tolerance)
