# shellcheck shell=bash disable=SC2154,SC2034
# Copies the plain files that a job takes from its parents a batch at a time, since hpc_take needs eight processes for
# each. inputs.sh sources this. Whatever else a job takes, and any file about which there is a doubt, goes to hpc_take.

# For each file in the batch: the eight arguments of hpc_take, its path, its job's folder, and the stamp that job left.
hpc_batch=() hpc_sources=() hpc_givers=() hpc_sums=()

# As hpc_take, but the file may not be there until hpc_take_batch has been called.
hpc_take_soon() {
    local hpc_giver hpc_sum
    hpc_find_given "${hpc_job%/*}/$1" "$3" "$2"
    if [[ $1 != - && -f $hpc_base/$4 && ! -L $hpc_base/$4 && ! $hpc_base/$4 -ef ./$5 ]] &&
        [[ ! -e $hpc_into/$5 && ! -L $hpc_into/$5 ]] && read -r hpc_sum 2>/dev/null <"$hpc_stamped"; then
        hpc_batch+=("$@") hpc_sources+=("$hpc_base/$4") hpc_givers+=("$hpc_giver") hpc_sums+=("$hpc_sum")
        ((${#hpc_sources[@]} < 250)) || hpc_take_batch
    else
        hpc_take_batch && hpc_take "$@"
    fi
}

hpc_take_batch() {
    local hpc_at hpc_giver hpc_target hpc_copied=() hpc_now=()
    [ "${#hpc_sources[@]}" != 0 ] || return 0
    # The stamps come last, so that they also show a change while the files were copied.
    hpc_copy_batch 2>/dev/null && mapfile -t hpc_now < <(hpc_stamp_batch 2>/dev/null)
    for hpc_at in "${!hpc_sources[@]}"; do
        hpc_giver=${hpc_givers[hpc_at]} hpc_target=$hpc_into/${hpc_batch[8 * hpc_at + 4]}
        if [[ -n ${hpc_copied[hpc_at]} && ${hpc_now[hpc_at]} = "${hpc_sums[hpc_at]} $hpc_at" ]]; then
            hpc_stamps+="${hpc_batch[8 * hpc_at]} ${hpc_sums[hpc_at]};"
            hpc_unprotect "$hpc_target"
        else
            { [ ! -e "$hpc_target" ] || rm -f "$hpc_target"; } && hpc_take "${hpc_batch[@]:8*hpc_at:8}"
        fi || return
    done
    hpc_batch=() hpc_sources=() hpc_givers=() hpc_sums=()
}

# Copies those that are too small to be linked, and marks them in hpc_copied.
hpc_copy_batch() {
    local hpc_at hpc_target hpc_sizes hpc_pairs=() hpc_folders=()
    mapfile -t hpc_sizes < <(stat -c %s "${hpc_sources[@]}")
    [ "${#hpc_sizes[@]}" = "${#hpc_sources[@]}" ] || return
    for hpc_at in "${!hpc_sources[@]}"; do
        ((hpc_sizes[hpc_at] < hpc_batch[8 * hpc_at + 6])) || continue
        hpc_target=$hpc_into/${hpc_batch[8 * hpc_at + 4]} hpc_copied[hpc_at]=1
        hpc_pairs+=("${hpc_sources[hpc_at]}" "$hpc_target") hpc_folders+=("${hpc_target%/*}")
    done
    hpc_find_reflink
    mkdir -p "${hpc_folders[@]}" && printf '%s\0' "${hpc_pairs[@]}" | xargs -0 -n 2 cp -p "$hpc_reflink"
}

# Prints what hpc_stamp would for each, and its number. cksum needs a file for each, on the node's own disk.
hpc_stamp_batch() (
    local hpc_at hpc_facts hpc_folder
    mapfile -t hpc_facts < <(TZ=UTC0 stat -Lc '%s %y' "${hpc_sources[@]}")
    hpc_folder=$(mktemp -d) || exit
    trap 'rm -rf "$hpc_folder"' EXIT
    for hpc_at in "${!hpc_sources[@]}"; do
        printf './%s %s\n' "${hpc_batch[8 * hpc_at + 3]}" "${hpc_facts[hpc_at]}" >"$hpc_folder/$hpc_at"
    done
    (CDPATH='' cd -- "$hpc_folder" && cksum "${!hpc_sources[@]}")
)
