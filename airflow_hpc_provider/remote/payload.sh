# shellcheck shell=bash
# Sets one job up in its working folder and becomes its payload. The wrapper sources this in a bash of its
# own, with the payload's file as $0, the revision's folder as $1, the job's as $2 and its definition on fd 9.

hpc_revision=$1 hpc_job=$2
hpc_name='' hpc_index='' hpc_kind=command hpc_text='' hpc_params='{}' hpc_function='' hpc_python=python3
hpc_source='' hpc_image='' hpc_gpus='' hpc_env=() hpc_setup=() hpc_inputs=()
IFS= read -r hpc_spec <&9 || exit 1
exec 9<&-
eval "$hpc_spec"
set --

export HPC_JOB_NAME=$hpc_name HPC_JOB_INDEX=$hpc_index
# shellcheck disable=SC2153
printf '%s' "$hpc_text" >"$0" && printf '%s\n' "$hpc_params" >"$HPC_PARAMS" || exit 1

# Each file appears by rename, because jobs can share a working folder. Large files are read-only hard
# links where that is possible, so that a thousand jobs do not make a thousand copies.
hpc_place() {
    local hpc_how hpc_blob hpc_path hpc_draft
    while IFS= read -r -d '' hpc_how && IFS= read -r -d '' hpc_blob && IFS= read -r -d '' hpc_path; do
        hpc_blob=$hpc_revision/$hpc_blob hpc_path=$2/$hpc_path
        hpc_draft=${hpc_path%/*}/.hpc-$HOSTNAME-$$
        [ -d "${hpc_path%/*}" ] || mkdir -p "${hpc_path%/*}" || return
        [ ! "$hpc_blob" -ef "$hpc_path" ] || continue
        { [ "$hpc_how" = link ] && ln "$hpc_blob" "$hpc_draft" 2>/dev/null; } ||
            cp "$hpc_blob" "$hpc_draft" || return
        mv -f "$hpc_draft" "$hpc_path" || return
    done <"$hpc_revision/bundles/$1"
}

# Only once for a job: its later attempts may have turned an input into a checkpoint.
if [ ! -e "$hpc_job/staged" ] && [ -n "${hpc_inputs[*]}$hpc_source" ]; then
    for hpc_bundle in "${hpc_inputs[@]}"; do hpc_place "$hpc_bundle" . || exit 1; done
    [ -z "$hpc_source" ] || hpc_place "$hpc_source" "$hpc_job/source" || exit 1
    : >"$hpc_job/staged"
fi

# A login defines module and conda, but a batch job has had none. These load the real thing on first use.
# shellcheck disable=SC1090,SC2317
if ! declare -F module >/dev/null && [[ "$hpc_text ${hpc_setup[*]}" == *module* ]]; then
    module() {
        local hpc_file hpc_options=$-
        unset -f module
        set +eu
        for hpc_file in /etc/profile.d/*.sh "${MODULESHOME:-/usr/share/modules}/init/bash"; do
            case $hpc_file in */init/bash) declare -F module >/dev/null && break ;; esac
            [ ! -r "$hpc_file" ] || . "$hpc_file" >/dev/null 2>&1 </dev/null
        done
        case $hpc_options in *e*) set -e ;; esac
        case $hpc_options in *u*) set -u ;; esac
        module "$@"
    }
    export -f module
fi
# shellcheck disable=SC2317
if ! declare -F conda >/dev/null && [[ "$hpc_text ${hpc_setup[*]}" == *conda* ]]; then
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
    export -f conda
fi

[ "${#hpc_env[@]}" = 0 ] || export "${hpc_env[@]}"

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

if [ "$hpc_kind" = function ]; then
    hpc_argv=("$hpc_python" -u "$hpc_revision/call_function.py" "$hpc_function" "$0" "$hpc_job/source")
elif [ "${hpc_text:0:2}" = '#!' ]; then
    # Read as the kernel reads it, since the folder may be mounted noexec.
    IFS=$' \t' read -r hpc_interpreter hpc_argument <"$0"
    [ "$hpc_interpreter" != '#!' ] || IFS=$' \t' read -r _ hpc_interpreter hpc_argument <"$0"
    hpc_argv=("${hpc_interpreter#'#!'}" ${hpc_argument:+"$hpc_argument"} "$0")
elif [ "$hpc_kind" = script ]; then
    hpc_argv=(bash "$0")
elif [ -n "$hpc_image" ]; then
    hpc_argv=(bash -e -o pipefail "$0")
else
    # In this shell, so that the command sees all that setup defined.
    set -e
    # shellcheck disable=SC1090
    . "$0"
    exit
fi

if [ -n "$hpc_image" ]; then
    hpc_runtime=$(type -P apptainer || type -P singularity) || {
        echo "airflow-hpc: resources.image needs apptainer, which is not on this node's PATH; load it in setup" >&2
        exit 127
    }
    hpc_argv=("$hpc_runtime" exec ${hpc_gpus:+--nv} --bind "${hpc_job%/*/*}" --bind "$PWD" --pwd "$PWD"
        "$hpc_image" "${hpc_argv[@]}")
fi
exec "${hpc_argv[@]}"
