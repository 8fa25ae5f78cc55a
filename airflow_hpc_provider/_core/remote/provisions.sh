# shellcheck shell=bash disable=SC2034,SC2154
# Gives a job its folder, inputs and secrets. payload.sh sources this only for a job that may have any, since merely
# reading it would take a tenth of a short job's time.

# Slurm runs a script from the job's private copy, which so far holds our launcher. A container cannot see it.
if [[ ${hpc_spooled:-} = */slurm_script && -z $hpc_image${hpc_ranks[*]} ]]; then
    { chmod u+w "$hpc_spooled" && cat "$0" >"$hpc_spooled" && hpc_self=$hpc_spooled; } 2>/dev/null
fi

if [ -n "$hpc_scratch" ]; then
    # shellcheck disable=SC1091
    (. "$hpc_revision/scratch.sh" && hpc_make_scratch) </dev/null || exit 1
    hpc_at=$(<"${0%.payload}.scratch")/work
    # Scripts begin with a cd to where they were submitted from.
    for hpc_file in SLURM_SUBMIT_DIR PBS_O_WORKDIR LS_SUBCWD SGE_O_WORKDIR JH_SUB_CWD; do
        [ ! "${!hpc_file}" -ef . ] || export "$hpc_file=$hpc_at"
    done
    cd "$hpc_at" || exit 1
fi
if [ -n "${hpc_inputs[*]}$hpc_source${hpc_links[*]}${hpc_carried[*]}${hpc_dir:+${hpc_outputs[*]}${hpc_taken[*]}}" ] ||
    [[ -d $hpc_job/stamps && -e $hpc_revision/inputs.sh ]]; then
    # shellcheck disable=SC1091
    (. "$hpc_revision/inputs.sh") </dev/null || exit 1
fi
# A warm process does the rest, once for many calls.
[ "$hpc_warm" != prepare ] || exit 0
# From here on, these are the options that show a container where the links lead.
hpc_inputs=()
if [ -n "$hpc_image" ]; then
    for ((hpc_at = 0; hpc_at < ${#hpc_links[@]}; hpc_at += 8)); do
        [ "${hpc_links[hpc_at]}" != - ] || hpc_inputs+=(--bind "$(readlink -f "${hpc_links[hpc_at + 3]}")")
    done
    hpc_at=0
    [ ! -e "$hpc_job/links" ] || while IFS= read -r -d '' hpc_file; do
        ((++hpc_at % 6)) || [[ $hpc_file = "${hpc_job%/*/*}"/* ]] || hpc_inputs+=(--bind "$hpc_file")
    done <"$hpc_job/links"
fi
[ -z "${hpc_ranks[*]}" ] || hpc_ranks+=("$hpc_member")

# The file has a key and a value for each of the stage's secrets. From here on, this job's are like its other variables.
if [ "${#hpc_secrets[@]}" != 0 ]; then
    hpc_at=${#hpc_env[@]}
    while IFS= read -r -d '' hpc_file && IFS= read -r -d '' hpc_argument; do
        for hpc_secret in "${hpc_secrets[@]}"; do
            [ "${hpc_secret#*=}" != "$hpc_file" ] || hpc_env+=("${hpc_secret%=*}=$hpc_argument")
        done
    done <"${hpc_job%/*/*}/secrets/$hpc_token"
    if [ "${#hpc_env[@]}" != $((hpc_at + ${#hpc_secrets[@]})) ]; then
        echo "airflow-hpc: the job's secrets are not in the stage folder any more" >&2
        exit 1
    fi
fi
