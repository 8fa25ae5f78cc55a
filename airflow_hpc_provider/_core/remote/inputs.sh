# shellcheck shell=bash disable=SC2154
# Places a job's inputs in its working folder. payload.sh sources this for a job that has any.

hpc_merge() {
    local hpc_from hpc_to
    for hpc_from in "$1"/*/; do
        hpc_from=${hpc_from%/}
        hpc_to=$2/${hpc_from##*/}
        { [ ! -d "$hpc_to" ] && mv -T "$hpc_from" "$hpc_to" 2>/dev/null; } || hpc_merge "$hpc_from" "$hpc_to" || return
    done
    find "$1" -maxdepth 1 -type f -exec mv -f -t "$2" {} +
}

# Each file appears by rename, because jobs can share a working folder. Large files are read-only hard
# links where that is possible, so that a thousand jobs do not make a thousand copies.
hpc_place() {
    local hpc_how hpc_blob hpc_path hpc_draft
    while IFS= read -r -d '' hpc_how && IFS= read -r -d '' hpc_blob && IFS= read -r -d '' hpc_path; do
        hpc_blob=$hpc_revision/$hpc_blob hpc_path=$2/$hpc_path
        hpc_draft=${hpc_path%/*}/.hpc-$HOSTNAME-$$
        [ -d "${hpc_path%/*}" ] || mkdir -p "${hpc_path%/*}" || return
        if [ "$hpc_how" = tree ]; then
            cp -R "$hpc_blob" "$hpc_draft" && (shopt -s nullglob dotglob && hpc_merge "$hpc_draft" "$2") || return
            rm -rf "$hpc_draft"
            continue
        fi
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

# hpc_link SLOT SOURCE PATH places a file of another job's or, with - for a slot, any that is on the cluster. A job's
# small file is copied, so that it may be changed, and copied again only if that job has run again.
hpc_link() {
    local hpc_from=$2 hpc_draft=.hpc-$HOSTNAME-$$ hpc_path=./$3
    if [ "$1" != - ]; then
        hpc_from=${hpc_job%/*}/$1/folder/$2
        [ -L "${hpc_job%/*}/$1/folder" ] || hpc_from=${hpc_job%/*}/$1/work/$2
    fi
    [ -e "$hpc_from" ] || { echo "airflow-hpc: the input $hpc_from is not there" >&2; return 1; }
    hpc_from=$(readlink -f "$hpc_from")
    hpc_inputs+=(--bind "$hpc_from")
    [ ! "$hpc_from" -ef "$hpc_path" ] || return 0
    [ ! -e "$hpc_job/linked" ] || [ ! -e "$hpc_path" ] || [ "$hpc_from" -nt "$hpc_job/linked" ] || return 0
    mkdir -p "${hpc_path%/*}" || return
    if [ "$1" != - ] && [ -n "$(find "$hpc_from" -prune -type f -size -32768)" ]; then
        cp "$hpc_from" "$hpc_draft"
    else
        ln -s "$hpc_from" "$hpc_draft"
    fi && mv -fT "$hpc_draft" "$hpc_path"
}
# From here on, these are the options that show a container the linked inputs.
hpc_inputs=()
for ((hpc_at = 0; hpc_at < ${#hpc_links[@]}; hpc_at += 3)); do hpc_link "${hpc_links[@]:hpc_at:3}" || exit 1; done
[ "${#hpc_links[@]}" = 0 ] || : >"$hpc_job/linked"
