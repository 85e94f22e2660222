"""Which tests can use this machine's GPUs."""

import pytest
import torch

GPUS = torch.cuda.device_count()
USES_NCCL = GPUS >= 2
ON_GPU = {"trainer.accelerator": "gpu"}
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU, and --gpus=1")


def accelerator_for(ranks):
    return "gpu" if USES_NCCL and ranks <= GPUS else "cpu"
