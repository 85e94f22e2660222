"""Tune prompts: `torchrun --nproc-per-node N launch/pretune.py --config FILE [KEY=VALUE ...]`."""

import sys

from megatron_ptune.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
