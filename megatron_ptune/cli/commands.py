"""What each command calls. Results go to standard output."""

from argparse import Namespace

import megatron_ptune


def train(options: Namespace) -> None:
    megatron_ptune.train(options.config, options.overrides)
