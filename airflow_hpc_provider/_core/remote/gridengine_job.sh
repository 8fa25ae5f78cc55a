#!/bin/bash
# Runs a submission's launcher on a Grid Engine node, and keeps the job's exit code from Grid Engine, which would
# start it again for 99, hold it for 100, and take one above 128 for a kill. The exit record has the real code.
#
#   gridengine_job.sh TOKEN_FOLDER

# Signals go to the whole process group, and the job has not ended until the wrapper has.
trap : TERM HUP INT QUIT USR1 USR2 ALRM XCPU
bash "$1/launch.sh" guarded
hpc_code=$?
[ "$hpc_code" != 0 ] || exit 0

{
    read -r hpc_attempt _ _ hpc_as_script _
    read -r -a hpc_slots
} <"$1/plan" || exit 1
# A user's own script that exits with 99 is asking Grid Engine to start it again.
[ "$hpc_as_script$hpc_code" != 199 ] || exit 99

# h_vmem is also a limit of each process, which is then refused memory instead of being killed.
hpc_slot=${hpc_slots[${#hpc_slots[@]} > 1 ? SGE_TASK_ID - 1 : 0]}
if [ "$(ulimit -v)" != unlimited ] && tail -c 1000 "$1/../../jobs/$hpc_slot/$hpc_attempt.err" 2>/dev/null |
    grep -qiE 'MemoryError|bad_alloc|(cannot|unable to) allocate|out of memory|memory exhausted'; then
    echo "airflow-hpc: the job was refused memory beyond its limit of $(ulimit -v) kB" >&2
fi
exit 1
