# shellcheck shell=bash
# What an allocation runs, as a job's command. Lines before these set the variables that are not set here.

hpc_top=$(cd "${hpc_top:?}" && pwd)
hpc_run=$hpc_top/packs/runs/${hpc_slot:?}
mkdir -p "${hpc_run%/*}"
# The jobs that a requeued allocation had claimed are a worker's to hand out again, and it will send a new one.
if [ -d "$hpc_run" ]; then
    printf 'again\nbye\n' >"$hpc_run/again.events"
    exit 0
fi
mkdir "$hpc_run"
if ! python3 -E -c 'import sys; sys.exit(sys.version_info < (3, 6))'; then
    printf 'note %s\nbye\n' "found no python3 of version 3.6 or newer on its PATH, which packing needs" >"$hpc_run/0.events"
    exit 127
fi

cd "$hpc_top/revisions/${hpc_tools:?}" || exit
# payload.sh has put it there, and decides anew for each job.
[ "${hpc_conda:-}" != 1 ] || unset -f conda
# The runners' own srun sets another.
export HPC_MPI_TYPE=${SLURM_MPI_TYPE:-}
# shellcheck disable=SC2086
exec ${hpc_on_each_node:-} python3 -E -S -B -m runner "$hpc_top" "$hpc_run" "{\"began\": $(date +%s), ${hpc_settings:?}}"
