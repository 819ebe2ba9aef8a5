#!/bin/bash
# The client as a small job of its own. It submits the workers that the job file's [cluster.slurm] asks for.
# With daskgraphtex on the PATH: sbatch deploy/client.sbatch JOB.toml
#SBATCH --job-name=daskgraphtex
#SBATCH --output=daskgraphtex-%j.log
#SBATCH --ntasks=1
#SBATCH --mem=4G
#SBATCH --time=24:00:00
set -euo pipefail

unset "${!SLURM_MEM_@}" # the workers' jobs ask for their own memory
PYTHONUNBUFFERED=1 exec daskgraphtex run "$@"
