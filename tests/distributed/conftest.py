import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest

from megatron_ptune import train
from tests.support.chats import with_conversations
from tests.support.devices import GPUS, NCCL_RANKS, accelerator_for, on_device
from tests.support.feedback import TASKS as FEEDBACK_TASKS
from tests.support.feedback import feedback_config
from tests.support.models import READERS
from tests.support.nemo import FIXTURES
from tests.support.passages import with_passages
from tests.support.processes import ROOT
from tests.support.runs import (
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    WINDOW_TASKS,
    make_config,
)
from tests.support.speech import with_speech
from tests.support.teachers import taught_config
from tests.support.worlds import World

pytest.register_assert_rewrite("tests.support.parity")


@pytest.fixture(scope="package", autouse=True)
def _choose_backend(pytestconfig):
    if os.environ.get("REQUIRE_GPUS") and GPUS < 2:
        pytest.exit(f"REQUIRE_GPUS is set, and {GPUS} of 2 GPUs are visible.", returncode=1)
    backend = f"NCCL up to {NCCL_RANKS} ranks, and gloo beyond" if GPUS else "gloo, on the CPU"
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\nThe distributed tests run on {backend}. GPUs: {GPUS}.")
    with pytest.MonkeyPatch.context() as patch:
        if GPUS == 1:
            patch.setenv("PYTHONPATH", str(ROOT / "tests/support/one_gpu"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="package")
def world(_choose_backend):
    """`world(ranks)` is the World of that size, which all of these tests share."""
    with ExitStack() as held:
        yield cache(lambda ranks: held.enter_context(World(ranks)))


@pytest.fixture(scope="module")
def case_config(tiny, speech, tmp_path_factory):
    """`case_config(case)` is the config of a `parity.Case`, in a folder of that case's name."""
    root = tmp_path_factory.mktemp("cases")

    def case_config(case, accelerator=None):
        accelerator = accelerator or accelerator_for(case.ranks)
        changes = case.changes | on_device(case.ranks) | {"trainer.accelerator": accelerator}
        backbone = FIXTURES / case.model if case.model.endswith(".nemo") else tiny(case.model)
        deep_tasks = WINDOW_TASKS if case.model == "mistral" else DEEP_TASKS
        tasks = deep_tasks if case.method.startswith(("deep", "lora")) else [KIND_TASK, ECHO_TASK]
        tasks = READING_TASKS if case.model in READERS else tasks
        if case.method.endswith("taught"):
            folder = root / accelerator / str(case)
            own_cache = {"model.data.index_mapping_dir": str(folder / "cache")}
            return taught_config(folder, backbone, changes | own_cache)
        if (kind := case.method.rpartition("-")[2]) in FEEDBACK_TASKS:
            folder = root / accelerator / str(case)
            own_cache = {"model.data.index_mapping_dir": str(folder / "cache")}
            return feedback_config(folder, backbone, kind, changes | own_cache)
        config = make_config(root / accelerator / str(case), backbone, changes, tasks)
        if case.method.endswith("passages"):
            return with_passages(make_config(root / accelerator / str(case), backbone, changes))
        if case.method.endswith("chat"):
            return with_conversations(config)
        return with_speech(config, speech) if case.method == "speech" else config

    return case_config


@pytest.fixture(scope="module")
def unsharded(case_config, world):
    """`unsharded(case)` is the config of a finished run of its model and method in one process."""
    finished = []

    def unsharded(case):
        accelerator = accelerator_for(case.ranks)
        config = case_config(replace(case, layout=(1, 1, 1), settings={}), accelerator)
        if config not in finished:
            if accelerator == "cpu":
                train(config)
            else:  # a GPU draws other dropout, and this process's own world is gloo's
                world(1).run(config)
            finished.append(config)
        return config

    return unsharded
