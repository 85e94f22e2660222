#!/usr/bin/env bash
# Tunes on several nodes with no network. First run `ptune download MODEL` on a login node, with an
# HF_HOME that the nodes can read. Keep TP within a node. With ptune on the PATH:
#   sbatch [SLURM OPTIONS] many_nodes.sbatch CONFIG [KEY=VALUE ...]
#SBATCH --job-name=ptune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # Slurm 22.05 to 23.02 do not pass it on
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}

srun --distribution=block --kill-on-bad-exit=0 --wait=60 ptune train --config "$@"
status=$?

# Status 75 means that the run has saved a checkpoint and wants to go on.
if [[ $status -eq 75 && ${SLURM_RESTART_COUNT:-0} -lt ${MAX_REQUEUES:-50} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
