#!/usr/bin/env bash
# Answers a file, with a replica on each GPU unless TP or PP is set. With ptune on the PATH:
#   sbatch [SLURM OPTIONS] predict.sbatch ARCHIVE DATA --output FILE [KEY=VALUE ...]
#SBATCH --job-name=ptune-predict
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=01:00:00
set -u
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # Slurm 22.05 to 23.02 do not pass it on

srun --kill-on-bad-exit=0 --wait=60 ptune predict model.data_parallel_size=auto "$@"
