"""A pytest plugin that puts each test in one suite, which is a marker and has a make target.

A test's suite is the one that it is marked with, or else that of its file or folder.
"""

import os
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SUITES = ("fast", "slow", "distributed", "external", "gpu")
# The nearest of these holds.
PATHS = {
    ".": "fast",
    "benchmarks": "slow",
    "cli/test_cache_command.py": "slow",
    "config/test_limits.py": "slow",
    "distributed": "distributed",
    "distributed/test_two_ranks.py": "fast",
    "formats": "slow",
    "gpu": "gpu",
    "hub": "external",
    "inference/engine/test_mixed_adapters.py": "slow",
    "inference/teacher": "slow",
    "kernels/fused": "slow",
    "kernels/recurrence/test_linear_attention.py": "slow",
    "kernels/test_meta_device.py": "slow",
    "model/families": "slow",
    "model/test_fused_kernel_selection.py": "slow",
    "model/layers/attention/test_memory.py": "slow",
    "model/layers/test_delta_net.py": "slow",
    "model/loading/test_peak_memory.py": "slow",
    "model/loading/test_quantization.py": "slow",
    "model/prompts/test_beyond_window.py": "slow",
    "packaging": "external",
    "parallel/test_megatron_import.py": "slow",
    "pretrained": "slow",
    "release": "slow",
    "server": "slow",
    "server/test_agent_clients.py": "external",
    "server/test_other_clients.py": "external",
    "slurm": "external",
    "tasks/objectives/test_beside_trl.py": "slow",
    "tasks/objectives/test_preference.py": "slow",
    "tasks/objectives/test_reward.py": "slow",
    "tasks/objectives/test_sentence_encoders.py": "slow",
    "training/auto/test_continuing.py": "slow",
    "training/auto/test_feedback.py": "slow",
    "training/test_adapter_strength.py": "slow",
    "training/test_rate_corrections.py": "slow",
    "training/test_sweep.py": "slow",
    "utils/test_progress_bar.py": "external",
}
# What a machine may lack although a make target has installed its packages.
_OF_THE_MACHINE = re.compile(r"GPU|x86|oneDNN|/proc|processes|namespaces|llama\.cpp|Slurm")


def nightly(*cases):
    """Returns these cases for `parametrize`, marked as nightly."""
    return [
        pytest.param(*case.values, marks=[*case.marks, pytest.mark.nightly], id=case.id)
        for case in map(_param, cases)
    ]


def nightly_except(cases, *kept):
    """Returns the cases for `parametrize`, with all but those kept marked as nightly."""
    cases = list(cases)
    assert all(case in cases for case in kept), kept
    return [case if case in kept else nightly(case)[0] for case in cases]


def _param(case):
    if hasattr(case, "marks"):
        return case
    return pytest.param(*case) if isinstance(case, tuple) else pytest.param(case)


def suite_of(path):
    """The suite of the unmarked tests in a file or folder."""
    place = path.relative_to(TESTS)
    return next(PATHS[x.as_posix()] for x in (place, *place.parents) if x.as_posix() in PATHS)


def suites_in(path):
    """The suites that a file or folder has tests of, found without importing it."""
    if path.is_dir():
        return {suite for file in path.rglob("test_*.py") for suite in suites_in(file)}
    source = path.read_text(encoding="utf-8")
    return {suite_of(path), *re.findall(rf"\bmark\.({'|'.join(SUITES)})\b", source)}


def pytest_ignore_collect(collection_path, config):
    """A suite imports only its own files, since the others' packages may not be installed."""
    wanted = config.getoption("markexpr").partition(" and ")[0]
    holds_tests = collection_path.is_dir() or collection_path.match("test_*.py")
    if wanted in SUITES and holds_tests and collection_path.is_relative_to(TESTS):
        return wanted not in suites_in(collection_path) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks each test with its suite, and refuses one that no target or two targets would run."""
    files = {path: suites_in(path) for path in {x.path for x in items} if TESTS in path.parents}
    for item in (item for item in items if item.path in files):
        marks = {mark.name for mark in item.iter_markers()}
        suite, *others = marks.intersection(SUITES) or [suite_of(item.path)]
        if others or suite not in files[item.path]:
            raise pytest.UsageError(f"{item.nodeid} needs one suite's mark, in its own file.")
        if suite == "fast" and marks & {"nightly", "interpreted"}:
            raise pytest.UsageError(f"{item.nodeid} is nightly or interpreted, so mark it slow.")
        item.add_marker(suite)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_a_package_is_missing((yield))


def _failed_if_a_package_is_missing(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("REQUIRE_PACKAGES"):
        _, _, reason = report.longrepr
        if "could not import" in reason or not _OF_THE_MACHINE.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason}, and REQUIRE_PACKAGES is set."
    return report
