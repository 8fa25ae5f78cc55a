# shellcheck shell=bash disable=SC2154,SC2034,SC1090,SC1091
# Puts a job in the environment that has been built for it. payload.sh sources this after the job's setup, with
# $hpc_environment as the stage's link to that.

hpc_give_up() {
    printf 'exit_code its environment %s' "$1" >"${0%.payload}.problem"
    echo "airflow-hpc: the job's environment $1" >&2
    exit 1
}

# The check looks at every file, so one of a stage's jobs does it for all that start within the same five minutes.
hpc_check_environment() (
    local hpc_now hpc_check hpc_turns=0
    printf -v hpc_now '%(%s)T' -1 2>/dev/null || hpc_now=$(date +%s)
    hpc_check=$hpc_environment.build/check-$((hpc_now / 300))
    [ -e "$hpc_built/ready" ] || exit
    [ ! -e "$hpc_check/passed" ] || exit 0
    if ! mkdir "$hpc_check" 2>/dev/null; then
        while [[ -d $hpc_check && ! -e $hpc_check/passed && -e $hpc_built/ready ]] && ((++hpc_turns < 300)); do sleep 0.2; done
        [ ! -e "$hpc_check/passed" ] || exit 0
    fi
    . "${hpc_environment%/*}/environments.sh"
    hpc_is_whole "$hpc_built" || { rm -rf "$hpc_check"; exit 1; }
    touch "$hpc_built/used" "$hpc_check/passed" 2>/dev/null
    rm -rf "$hpc_environment.build/check-$((hpc_now / 300 - 2))"
)

hpc_built=$(readlink "$hpc_environment")
hpc_check_environment || hpc_give_up "$hpc_built has lost files since it was built; the task's next try builds it again"
read -r hpc_file <"$hpc_built/machine"
if [[ $hpc_file != "$HOSTTYPE" || (-z $hpc_image && -L $hpc_built/env/bin/python && ! -x $hpc_built/env/bin/python) ]]; then
    [ ! -L "$hpc_environment.build/alias" ] || rm -f "$(readlink "$hpc_environment.build/alias")"
    hpc_give_up "is for another processor than $HOSTNAME has, or for a Python that it lacks; set build_on to \"node\" in the connection"
fi

hpc_python=$hpc_built/env/bin/python
export PATH=$hpc_built/env/bin:$PATH
if [ -d "$hpc_built/env/conda-meta" ]; then
    export CONDA_PREFIX=$hpc_built/env PYTHONNOUSERSITE=1
    for hpc_file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ ! -e "$hpc_file" ] || . "$hpc_file"; done
    . "$hpc_built/variables"
else
    export VIRTUAL_ENV=$hpc_built/env
fi
# A module's packages must not hide those that were asked for.
for hpc_file in "$hpc_built"/env/lib/python*/site-packages; do
    [[ -z $PYTHONPATH || ! -d $hpc_file ]] || export PYTHONPATH=$hpc_file:$PYTHONPATH
done
if [ -n "$hpc_image" ]; then
    hpc_inputs+=(--bind "$hpc_built")
    export {APPTAINER,SINGULARITY}ENV_PREPEND_PATH="$hpc_built/env/bin"
fi
unset -f hpc_give_up hpc_check_environment
unset hpc_built hpc_environment
