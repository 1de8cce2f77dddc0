#!/usr/bin/env bash
# One process for each GPU, on 16 trays of four. Usage:
#   sbatch examples/train.sbatch og2-7b train.batch_size=512 data.path=FILE run_dir=FOLDER
# The data, the run folder and data.cache_dir must be on storage that every node sees.
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
# All 16 in one NVLink rack. Take this out on a cluster that has none, as with H100s.
#SBATCH --segment=16
# All of a node's cores and memory: checkpoints and offloaded activations pass through the host.
#SBATCH --exclusive
#SBATCH --mem=0
# Time to finish a step and save it. The job's time limit must be well over that.
#SBATCH --signal=B:USR1@1200
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# The fraction of memory that `jaxprec plan` counts on. JAX's default is 75%.
export XLA_CLIENT_MEM_FRACTION=${XLA_CLIENT_MEM_FRACTION:-${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}}
unset XLA_PYTHON_CLIENT_MEM_FRACTION
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export COORDINATOR=${hosts[0]}:${COORDINATOR_PORT:-29500}

# Only the time limit sends USR1, so a job that failed or was cancelled is not requeued.
save_and_requeue() {
  # This reaches the training processes, and not this script. On it they save, and exit with 143.
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait "$training" || scontrol requeue "$SLURM_JOB_ID"
  exit 0
}

# In the background, because a shell runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit --cpus-per-task=$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE)) \
  bash -c 'exec jaxprec train "$@" --coordinator "$COORDINATOR" --processes "$SLURM_NTASKS" \
    --process-id "$SLURM_PROCID" --local-device "$SLURM_LOCALID"' _ "$@" &
training=$!
trap save_and_requeue USR1
wait "$training"
