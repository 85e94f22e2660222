"""One GPU beside the CPU. Each device's runs are made in a process of their own."""

from importlib.util import find_spec

import pytest

from tests.support.devices import GPUS
from tests.support.models import MODELS
from tests.support.processes import run_in_one_world
from tests.support.runs import DEEP, KIND_TASK, make_config, read_metrics

pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def p_tuning(kind):
    return {"model.virtual_prompt_style": "p-tuning", "model.p_tuning.encoder_type": kind}


FLASH = {"trainer.precision": "bf16", "model.use_flash_attention": True}
# Each case's backbone, method, settings on the GPU alone, and tolerance against the CPU's float32.
CASES = {
    **{name: (name, {}, {}, 1e-4) for name in MODELS},
    "deep": ("flan-t5", DEEP, {}, 1e-4),
    **{kind: ("gpt2", p_tuning(kind), {}, 1e-3) for kind in ("tpmlp", "lstm")},
    "fused_adam": ("gpt2", {"model.optim.name": "fused_adam"}, {}, 1e-4),
    "flash-mistral": ("mistral", DEEP, FLASH, 0.05),
    "flash-t5": ("flan-t5", {}, FLASH, 0.05),
}
if find_spec("transformer_engine"):
    CASES["transformer_engine"] = ("llama2", {}, {"model.transformer_engine": True}, 0.01)


@pytest.fixture(scope="module")
def configs(tiny, tmp_path_factory):
    root, configs = tmp_path_factory.mktemp("gpu"), {}
    task = KIND_TASK | {"validation_metric": "token_f1"}  # so that validation decodes
    for device in ("cpu", "gpu"):
        for name, (model, changes, on_gpu, _) in CASES.items():
            changes = changes | {"trainer.accelerator": device, "model.optim.lr": 0.01}
            changes |= on_gpu if device == "gpu" else {}
            configs[device, name] = make_config(root / device / name, tiny(model), changes, [task])
        world = run_in_one_world(1, [configs[device, name] for name in CASES])
        assert world.returncode == 0, world.stderr
    return configs


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_cpus_losses(configs, name):
    for key in ("train_loss", "val_loss"):
        expected = pytest.approx(read_metrics(configs["cpu", name], key), rel=CASES[name][-1])
        assert read_metrics(configs["gpu", name], key) == expected
