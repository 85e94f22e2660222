import os
import shutil
from functools import cache

import pytest
import torch
from hypothesis import settings

from megatron_ptune import train
from tests.support.chats import write_chat_model
from tests.support.models import write_model
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    LORA,
    WINDOW_TASKS,
    make_config,
)
from tests.support.speech import write_speech

pytest_plugins = ["tests.support.suites"]
pytest.register_assert_rewrite("tests.support.oracles")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpus", type=int, help="use the GPUs if there are at least this many")
    parser.addoption("--part", default="0/1", help="K/N runs every N-th test, from the K-th")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    number, parts = map(int, config.getoption("part").split("/"))
    groups = [item.path if item.get_closest_marker("together") else item for item in items]
    own = set(list(dict.fromkeys(groups))[number::parts])
    items[:] = [item for item, group in zip(items, groups, strict=True) if group in own]


def pytest_configure(config):
    """Most tests hold a default run to a CPU's float32, so they must not find a GPU."""
    wanted = config.getoption("gpus")
    if wanted is None or torch.cuda.device_count() < wanted:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTUNE_CACHE", str(tmp_path_factory.mktemp("token-cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of one of `support.models.MODELS`. Do not change it."""
    return cache(lambda name: write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def copy_of(tiny, tmp_path):
    """`copy_of(name)` is a tiny model that the test may change."""
    return lambda name: shutil.copytree(tiny(name), tmp_path / "backbone")


@pytest.fixture
def chat_model(tiny, tmp_path):
    """`chat_model(template)` is a tiny Llama with that chat template, always in the same folder."""
    return lambda template: write_chat_model(tiny("llama3"), tmp_path / "model", template)


@pytest.fixture(scope="session")
def tuned(tiny, tmp_path_factory):
    """`tuned(name)` is an archive of the tasks `kind` and `echo` on that tiny model.

    With `deep-` before the name, their prompts are deep ones. With `lora-`, they have adapters.
    """

    def tune(name):
        folder = tmp_path_factory.mktemp(f"tuned-{name}")
        if name.startswith("lora-"):
            changes = LORA | {"model.optim.lr": 0.05}
            return train(make_config(folder, tiny(name.removeprefix("lora-")), changes, DEEP_TASKS))
        if name.startswith("deep-"):
            tasks = WINDOW_TASKS if name.endswith("mistral") else DEEP_TASKS
            return train(make_config(folder, tiny(name.removeprefix("deep-")), DEEP, tasks))
        return train(make_config(folder, tiny(name), tasks=[KIND_TASK, ECHO_TASK]))

    return cache(tune)


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """A folder with a tiny Whisper, tar shards of unequal size, and manifests. Do not change it."""
    return write_speech(tmp_path_factory.mktemp("speech"))
