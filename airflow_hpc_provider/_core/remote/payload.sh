# shellcheck shell=bash disable=SC2034
# Sets one job up in its working folder and becomes its payload. The wrapper sources this in a bash of its
# own, with the payload's file as $0, the revision's folder as $1, the job's as $2 and its definition on fd 9.

hpc_revision=$1 hpc_job=$2
hpc_name='' hpc_index='' hpc_kind=command hpc_text='' hpc_params='{}' hpc_function='' hpc_python=python3
hpc_source='' hpc_image='' hpc_gpus='' hpc_sized='' hpc_args=() hpc_env=() hpc_setup=() hpc_inputs=()
hpc_links=() hpc_secrets=() hpc_token='' hpc_carried=() hpc_outputs=() hpc_taken=() hpc_dir='' hpc_member=''
hpc_environment='' hpc_group='' hpc_shared='' hpc_uses='' hpc_scratch='' hpc_ranks=() hpc_gathers='' hpc_warm=''
IFS= read -r hpc_spec <&9 || exit 1
exec 9<&-
eval "$hpc_spec"
set --

export HPC_JOB_NAME=$hpc_name HPC_JOB_INDEX=$hpc_index
# shellcheck disable=SC2153
printf '%s' "$hpc_text" >"$0" && printf '%s\n' "$hpc_params" >"$HPC_PARAMS" || exit 1

hpc_self=$0
if [[ -n ${hpc_spooled:-}$hpc_scratch$hpc_source$hpc_dir$hpc_image || -d $hpc_job/stamps || $hpc_warm = prepare ||
    -n ${hpc_inputs[*]}${hpc_links[*]}${hpc_carried[*]}${hpc_ranks[*]}${hpc_secrets[*]} ]]; then
    # shellcheck disable=SC1091
    . "$hpc_revision/provisions.sh"
fi
unset hpc_spooled hpc_links hpc_carried hpc_outputs hpc_taken hpc_dir hpc_member hpc_group hpc_shared hpc_uses hpc_keep
unset hpc_scratch hpc_gathers hpc_secrets hpc_secret hpc_token hpc_argument

# Where a site exports nothing to a job, srun would export nothing of env and setup to its steps.
if [ -n "${SLURM_EXPORT_ENV:-}" ] && { [ "$hpc_kind" != script ] || [ -n "${hpc_env[*]}${hpc_setup[*]}" ]; }; then
    export SLURM_EXPORT_ENV=ALL
fi
# From 22.05 to 23.02, srun does not inherit a job's CPUs. Later releases set SLURM_TRES_PER_TASK for that.
if [ -n "$hpc_sized" ] && [ -n "${SLURM_CPUS_PER_TASK:-}" ] && [ -z "${SLURM_TRES_PER_TASK:-}" ]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi
[ "${#hpc_env[@]}" = 0 ] || export "${hpc_env[@]}"

# A login does not hand conda's function to a job, nor module's if its shell is not bash or nothing is exported.
# These load the real thing on first use.
hpc_has_modules() {
    local hpc_file
    for hpc_file in "${MODULESHOME:-}" /usr/share/modules /etc/profile.d/*[Mm]od*.sh; do
        [ ! -e "$hpc_file" ] || return 0
    done
    return 1
}
# shellcheck disable=SC1090,SC1091,SC2317
if ! declare -F module >/dev/null && hpc_has_modules; then
    module() {
        local hpc_file hpc_options=$-
        unset -f module
        set +eu
        {
            [ -z "$MODULESHOME" ] || . "$MODULESHOME/init/bash"
            declare -F module || for hpc_file in /etc/profile.d/*.sh; do . "$hpc_file"; done
            declare -F module || . /usr/share/modules/init/bash
        } >/dev/null 2>&1 </dev/null
        case $hpc_options in *e*) set -e ;; esac
        case $hpc_options in *u*) set -u ;; esac
        module "$@"
    }
    export -f module
fi
hpc_conda=''
# shellcheck disable=SC2317
if ! declare -F conda >/dev/null; then
    conda() {
        local hpc_file
        unset -f conda
        for hpc_file in "${CONDA_EXE:-}" "$(type -P conda)" ~/{miniforge3,miniconda3,anaconda3}/bin/conda; do
            if [ -x "$hpc_file" ]; then
                eval "$("$hpc_file" shell.bash hook)"
                break
            fi
        done
        conda "$@"
    }
    hpc_conda=1
    # Asking for its text costs a process, and only setup can replace it.
    [ "${#hpc_setup[@]}" = 0 ] || hpc_conda=$(declare -f conda)
fi

# Unlike set -e, this leaves alone the files and functions that a line calls, which often fail on purpose.
# shellcheck disable=SC2317
hpc_on_setup_error() {
    [ "${#BASH_SOURCE[@]}" = 2 ] || return 0
    echo "airflow-hpc: setup entry $((hpc_at + 1)) failed with exit code $1" >&2
    exit "$1"
}
trap 'hpc_on_setup_error $?' ERR
set -o pipefail
for hpc_at in "${!hpc_setup[@]}"; do eval "${hpc_setup[hpc_at]}"; done
trap - ERR
set +u

# A script may test whether there is a conda, so ours stays only if there is. A command may yet load its module.
if [ "$hpc_conda" = 1 ] || { [ -n "$hpc_conda" ] && [ "$(declare -f conda)" = "$hpc_conda" ]; }; then
    for hpc_file in "$CONDA_EXE" ~/{miniforge3,miniconda3,anaconda3}/bin/conda; do [ -x "$hpc_file" ] && break; done
    if [ -x "$hpc_file" ] || type -P conda || { [ "$hpc_kind" = command ] && declare -F module; }; then
        export -f conda
    else
        unset -f conda
    fi >/dev/null
fi

if [ -n "$hpc_environment" ]; then
    hpc_environment=${hpc_job%/*/*}/environments/$hpc_environment
    # shellcheck disable=SC1091
    . "${hpc_environment%/*}/use_environment.sh" || exit 1
fi

if [[ $hpc_kind = command && ${hpc_text:0:2} != '#!' && -z $hpc_image${hpc_ranks[*]} ]]; then
    # In this shell, so that the command sees all that setup defined.
    set -e
    # shellcheck disable=SC1090
    . "$0"
    exit
fi

if [ "$hpc_kind" = function ]; then
    hpc_file=${hpc_warm:+warm_calls.py}
    hpc_argv=("$hpc_python" -u "$hpc_revision/${hpc_file:-call_function.py}" "$hpc_function" "$0" "$hpc_job/source")
elif [ "${hpc_text:0:2}" = '#!' ]; then
    # Read as the kernel reads it, since the folder may be mounted noexec.
    IFS=$' \t' read -r hpc_interpreter hpc_argument <"$0"
    [ "$hpc_interpreter" != '#!' ] || IFS=$' \t' read -r _ hpc_interpreter hpc_argument <"$0"
    hpc_argv=("${hpc_interpreter#'#!'}" ${hpc_argument:+"$hpc_argument"} "$hpc_self")
elif [ "$hpc_kind" = script ]; then
    hpc_argv=(bash "$hpc_self")
else
    hpc_argv=(bash -e -o pipefail "$0")
fi

if [ -n "$hpc_image" ]; then
    hpc_runtime=$(type -P apptainer || type -P singularity) || {
        echo "airflow-hpc: resources.image needs apptainer, which is not on this node's PATH; load it in setup" >&2
        exit 127
    }
    hpc_argv=("$hpc_runtime" exec ${hpc_gpus:+--nv} --bind "${hpc_job%/*/*}" --bind "${0%/*}" --bind "$PWD" --pwd "$PWD"
        "${hpc_inputs[@]}" "$hpc_image" "${hpc_argv[@]}")
fi
if [ -n "${hpc_ranks[*]}" ]; then
    hpc_file=${0##*/}
    hpc_argv=("$BASH" "$hpc_revision/ranks.sh" job "$hpc_job/${hpc_file%.payload}.ranks" "${hpc_ranks[@]}" "${hpc_argv[@]}")
fi
exec "${hpc_argv[@]}" "${hpc_args[@]}"
