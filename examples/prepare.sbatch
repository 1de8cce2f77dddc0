#!/usr/bin/env bash
# Tokenizes a corpus on 32 nodes. Give it the keys that the run will get:
#   sbatch examples/prepare.sbatch llama3-8b data.path=FOLDER data.cache_dir=FOLDER
# The data and data.cache_dir must be on storage that every node sees.
#SBATCH --array=0-31
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
# A task that is run again keeps its finished shards.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exec jaxprec prepare "$@" --task-id "$SLURM_ARRAY_TASK_ID" --tasks "$SLURM_ARRAY_TASK_COUNT"
