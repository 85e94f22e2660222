"""Runs many configs in one world, because starting one costs more than a tiny run does."""

import json
import sys
from pathlib import Path

from megatron_ptune import train

for config in json.loads(Path(sys.argv[1]).read_text()):
    train(config)
