"""Predict a file: `torchrun --nproc-per-node N launch/predict.py ARCHIVE DATA --output FILE`.

Or, with NeMo's inference keys, `launch/predict.py --config FILE [KEY=VALUE ...]`.
"""

import sys

from megatron_ptune.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
