import os

import pytest

from tests.support.devices import GPUS, USES_NCCL


@pytest.fixture(scope="package", autouse=True)
def _say_which_backend(pytestconfig):
    if os.environ.get("REQUIRE_GPUS") and not USES_NCCL:
        pytest.exit(f"REQUIRE_GPUS is set, and {GPUS} of 2 GPUs are visible.", returncode=1)
    backend = f"NCCL up to {GPUS} ranks, and gloo beyond" if USES_NCCL else "gloo, on the CPU"
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\nParity and resume run on {backend}.")
