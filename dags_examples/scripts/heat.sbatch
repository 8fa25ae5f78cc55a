#!/bin/bash
#SBATCH --job-name=heat
#SBATCH --ntasks=2
#SBATCH --time=5
#SBATCH --output=heat-%j.log

srun bash -c 'echo "rank $SLURM_PROCID is warm"'
