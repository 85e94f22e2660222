"""Writing a benchmark's figures to benchmarks/results/, from which the docs' tables are made."""

import json
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.tables import RESULTS, ROOT
from megatron_ptune.parallel.environment import usable_cores

_LIBRARIES = {"PyTorch": "torch", "PEFT": "peft", "transformers": "transformers"}


def record(name: str, command: str, cases: Sequence[Mapping[str, Any]], gpu: str = "") -> None:
    releases = {title: version(package).split(".")[:2] for title, package in _LIBRARIES.items()}
    git = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(git, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    results = {
        "hardware": gpu or _cpu(),
        "software": ", ".join(f"{title} {'.'.join(x)}" for title, x in releases.items()),
        "command": command,
        "commit": commit.strip(),
        "cases": cases,
    }
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def _cpu() -> str:
    info = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info, re.MULTILINE))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return f"{usable_cores()} cores, {facts.get('model name', platform.machine())}{family}"
