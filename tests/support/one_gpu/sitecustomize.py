"""On PYTHONPATH, this lets a job of two ranks use NCCL on a single GPU.

NCCL refuses two ranks of one host on one card. Here each is a host of its own, and they talk over
the loopback interface. Nothing about the GPU itself is changed.
"""

import os

if os.environ.get("WORLD_SIZE") == "2":
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    rank = os.environ["RANK"]
elif os.environ.get("SLURM_STEP_NUM_TASKS") == "2":
    rank = os.environ["SLURM_PROCID"]
    os.environ.update(SLURM_LOCALID="0", SLURM_NODEID=rank, SLURM_STEP_TASKS_PER_NODE="1(x2)")
else:
    rank = None

if rank is not None:
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket"
    )
