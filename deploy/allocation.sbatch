#!/bin/bash
# A scheduler, one worker per task and the client, all inside one allocation, so that you can submit and log off.
# From the project's root, with daskgraphtex on the PATH: sbatch --ntasks 64 deploy/allocation.sbatch JOB.toml
#SBATCH --job-name=daskgraphtex
#SBATCH --output=daskgraphtex-%j.log
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=3G
#SBATCH --time=04:00:00
set -euo pipefail

run=$(mktemp -d "$PWD/.daskgraphtex-XXXXXX") # every node must see it
trap 'kill -9 $(jobs -p) 2>/dev/null; rm -rf "$run"' EXIT
"${DEPLOY:-deploy}/make-certificates.sh" "$run" >/dev/null 2>&1
export DASK_CONFIG=$run/dask.yaml DASK_LOGGING__DISTRIBUTED=warning PYTHONUNBUFFERED=1
shared=(--protocol tls --scheduler-file "$run/scheduler.json" --no-dashboard --dashboard-address 127.0.0.1:0)

dask scheduler --port 0 "${shared[@]}" &
srun dask worker --nthreads 1 --memory-limit "${SLURM_MEM_PER_CPU:-3072}MiB" "${shared[@]}" &
daskgraphtex run "$@" --scheduler "$run/scheduler.json" --wait 600
