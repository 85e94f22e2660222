"""Writing a benchmark's figures to benchmarks/results/, from which the docs' tables are made."""

import json
import platform
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.carried_wheels import installed_version
from benchmarks.markdown import RESULTS, ROOT, Json, is_recorded, read
from megatron_ptune.parallel.environment import usable_cores
from megatron_ptune.utils.errors import counted

_LIBRARIES = {"PyTorch": "torch", "PEFT": "peft", "transformers": "transformers"}
_CASE_KEYS = ("backbone", "data", "batch", "virtual_tokens", "deep")


def provenance(command: str, gpu: str = "") -> Json:
    versions = {title: installed_version(package) for title, package in _LIBRARIES.items()}
    releases = {title: x.split(".")[:2] for title, x in versions.items() if x is not None}
    return {
        "hardware": gpu or _cpu(),
        "software": ", ".join(f"{title} {'.'.join(x)}" for title, x in releases.items()),
        "command": command,
        "commit": measured_commit(),
    }


def record(name: str, command: str, cases: Sequence[Mapping[str, Any]], gpu: str = "") -> None:
    results = provenance(command, gpu) | {"cases": cases}
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def recorded_cases(name: str) -> list[Json]:
    """The cases in a results file, or none before its first run."""
    return read(name)["cases"] if is_recorded(name) else []


def record_speed_case(command: str, case: Json, gpu: str = "") -> None:
    """The file's other cases stay, each with its own commit, if its source line still fits them."""
    source, earlier = provenance(command, gpu), []
    if is_recorded("speed"):
        results = read("speed")
        if all(results[key] == source[key] for key in ("hardware", "software")):
            earlier = results["cases"]
        else:
            print("speed.json is from other hardware or software: starting anew.", file=sys.stderr)
    cases = [*earlier, case | {"commit": source["commit"]}]
    latest = {tuple(x[key] for key in _CASE_KEYS): x for x in cases}
    record("speed", command, sorted(latest.values(), key=lambda x: not x["in_mean"]), gpu)


def measured_commit() -> str | None:
    """With `-dirty` if a file has changed since, other than the results; None without git."""
    try:
        commit = _git("rev-parse", "--short", "HEAD")
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    changed = _git("diff", "--name-only", "HEAD", "--", ".", ":!benchmarks/results")
    return f"{commit}-dirty" if changed else commit


def _git(*arguments: str) -> str:
    command = ["git", *arguments]
    return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()


def _cpu() -> str:
    info = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info, re.MULTILINE))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return (
        f"{counted(usable_cores(), 'core')}, {facts.get('model name', platform.machine())}{family}"
    )
