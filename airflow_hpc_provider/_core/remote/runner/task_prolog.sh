# shellcheck shell=bash disable=SC2153
# Slurm runs this for each task of a packed job's step, which it has shown all the allocation's GPUs.

set -f
[ -z "$HPC_STEP_CPUS" ] || echo "export SLURM_CPUS_PER_TASK=$HPC_STEP_CPUS"
for hpc_word in $HPC_STEP_GPUS; do
    [ "${hpc_word%%:*}" != "$SLURMD_NODENAME" ] || echo "export ${hpc_word#*:}"
done
