"""Running the real program in real processes."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PTUNE = [sys.executable, "-m", "megatron_ptune"]


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]


def run(command, timeout=240, **options):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, **({"cwd": ROOT} | options)
    )
