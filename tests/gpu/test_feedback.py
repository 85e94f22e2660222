"""Preferences and rewards on a GPU, through CUDA graphs."""

import pytest

from megatron_ptune import train
from tests.support.beside_the_cpu import NOTICE
from tests.support.devices import ON_GPU, counted_graphs, needs_gpu
from tests.support.feedback import feedback_config
from tests.support.runs import DEEP_LORA, read_metrics

pytestmark = needs_gpu

CHOICES = {"choices": "auto", "reward_function": None}


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [("flan-t5", "pairs", {}), ("llama3", "marks", {}), ("llama3", "reward", CHOICES)],
)
def test_a_run_has_the_cpus_gradients(tiny, tmp_path, caplog, name, kind, keys):
    changes = DEEP_LORA | {"model.optim.lr": 0.01}
    on_gpu, on_cpu = (
        feedback_config(tmp_path / folder, tiny(name), kind, changes | placement, **keys)
        for folder, placement in (("gpu", ON_GPU), ("cpu", {}))
    )
    train(on_cpu)
    with counted_graphs() as counts:
        train(on_gpu)
    expected = read_metrics(on_cpu, "grad_norm")
    assert read_metrics(on_gpu, "grad_norm") == pytest.approx(expected, rel=1e-3)
    assert counts["replays"]
    assert NOTICE not in caplog.text


@pytest.mark.nightly
def test_answers_are_sampled_from_the_updated_task(tiny, tmp_path, caplog):
    """A GPU draws other noise than a CPU, so two runs on it are compared."""
    rewards = []
    for rate in (1e-20, 0.1):
        changes = DEEP_LORA | ON_GPU | {"model.optim.lr": rate, "model.optim.adapter_lr": rate}
        config = feedback_config(tmp_path / str(rate), tiny("flan-t5"), "reward", changes)
        train(config)
        rewards.append(read_metrics(config, "train_reward"))
    assert rewards[0][0] == rewards[1][0]
    assert rewards[0][1:] != rewards[1][1:]
    assert NOTICE not in caplog.text
