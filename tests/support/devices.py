"""Which tests can use this machine's GPUs."""

import torch

GPUS = torch.cuda.device_count()
USES_NCCL = GPUS >= 2


def accelerator_for(ranks):
    return "gpu" if USES_NCCL and ranks <= GPUS else "cpu"
