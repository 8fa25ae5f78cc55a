# shellcheck shell=bash disable=SC2154
# Stands in for srun, which $hpc_srun names, on a packed job's PATH. No variable tells srun which nodes to use. And steps
# that overlap would all be held to the same few cores if it knew how many each task has, so that is kept from it.

export HPC_STEP_CPUS=$SLURM_CPUS_PER_TASK
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK
read -r -a hpc_options <<<"$HPC_SRUN_OPTIONS"
while [[ $1 = -?* && $1 != -- ]]; do
    case $1 in
    -c | --cpus-per-task) HPC_STEP_CPUS=$2 && shift ;;
    -c* | --cpus-per-task=*) HPC_STEP_CPUS=${1//[!0-9]/} ;;
    --exact) ;;
    *) hpc_options+=("$1") && [[ $1 = -[DeiJmNnowx] || $2 =~ ^[0-9]+$ ]] && hpc_options+=("$2") && shift ;;
    esac
    shift || break
done
exec "$hpc_srun" "${hpc_options[@]}" "$@"
