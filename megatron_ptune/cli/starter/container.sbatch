#!/usr/bin/env bash
# Tunes in an image built from docker/Dockerfile, through Slurm's Pyxis plugin. The working
# directory and HF_HOME are mounted; add others to MOUNTS, with commas between them.
#   IMAGE=ptune.sqsh sbatch [SLURM OPTIONS] container.sbatch CONFIG [KEY=VALUE ...]
#SBATCH --job-name=ptune
#SBATCH --nodes=1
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
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
mkdir -p "$HF_HOME"
image=${IMAGE:?names the container image}
# Pyxis looks for an image in a registry, unless its name starts with a dot or a slash.
if [[ -f $image ]]; then
    image=$(realpath "$image")
fi

srun --container-image="$image" --container-workdir="$PWD" \
    --container-mounts="$PWD:$PWD,$HF_HOME:$HF_HOME${MOUNTS:+,$MOUNTS}" \
    --kill-on-bad-exit=0 --wait=60 ptune train --config "$@"
status=$?

# Status 75 means that the run has saved a checkpoint and wants to go on.
if [[ $status -eq 75 && ${SLURM_RESTART_COUNT:-0} -lt ${MAX_REQUEUES:-50} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
