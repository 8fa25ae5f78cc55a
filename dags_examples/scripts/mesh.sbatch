#!/bin/bash
#SBATCH --job-name=mesh
#SBATCH --array=1-3
#SBATCH --time=5

echo "{{ this is not Jinja }} level $SLURM_ARRAY_TASK_ID" >"level-$SLURM_ARRAY_TASK_ID.txt"
