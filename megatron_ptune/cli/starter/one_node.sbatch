#!/usr/bin/env bash
# Tunes on one node, and resumes after the time limit. With ptune on the PATH:
#   sbatch [SLURM OPTIONS] one_node.sbatch CONFIG [KEY=VALUE ...]
# The signal must come early enough for one step and a save.
#SBATCH --job-name=ptune
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # Slurm 22.05 to 23.02 do not pass it on

srun --kill-on-bad-exit=0 --wait=60 ptune train --config "$@"
status=$?

# Status 75 means that the run has saved a checkpoint and wants to go on.
if [[ $status -eq 75 && ${SLURM_RESTART_COUNT:-0} -lt ${MAX_REQUEUES:-50} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
