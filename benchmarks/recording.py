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
    results = {
        "hardware": gpu or _cpu(),
        "software": ", ".join(f"{title} {'.'.join(x)}" for title, x in releases.items()),
        "command": command,
        "commit": measured_commit(),
        "cases": cases,
    }
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def measured_commit() -> str:
    """With `-dirty` if a file has changed since, other than the results themselves."""
    commit = _git("rev-parse", "--short", "HEAD")
    changed = _git("diff", "--name-only", "HEAD", "--", ".", f":!{RESULTS.relative_to(ROOT)}")
    return f"{commit}-dirty" if changed else commit


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _cpu() -> str:
    info = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info, re.MULTILINE))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return f"{usable_cores()} cores, {facts.get('model name', platform.machine())}{family}"
