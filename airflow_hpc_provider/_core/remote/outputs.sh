# shellcheck shell=bash disable=SC2154,SC2034,SC1091
# What follows a job, in its working folder: lists what it wrote, checks the inputs that others have too, and sets
# aside what later jobs could change. The wrapper sources this, and so does the runner for any but the simplest jobs.
#
# An entry of hpc_outputs is ! or ?, for required or not; what it takes that was there before (n for nothing, l for
# leftovers, a for all); and its path or glob.

. "$hpc_revision/files.sh"
[ -z "$hpc_dir" ] || . "$hpc_revision/working_dir.sh"

hpc_problem='' hpc_giver='' hpc_top='' hpc_followed='' hpc_reflink='' hpc_listed=''
[ ! -e "$hpc_prefix.problem" ] || IFS= read -r -d '' hpc_problem <"$hpc_prefix.problem"
# If it never got to run, whatever is in the folder is somebody else's.
[ -z "$hpc_problem" ] && { [ -z "$hpc_dir" ] || [ -e "$hpc_job/staged" ]; } || hpc_outputs=() hpc_taken=()
declare -A hpc_before=()
[ ! -s "$hpc_job/before" ] || while IFS= read -r -d '' hpc_kind && IFS= read -r -d '' hpc_key; do
    hpc_before[$hpc_key]=$hpc_kind
done <"$hpc_job/before"
[ -z "$hpc_scratch" ] || { . "$hpc_revision/scratch.sh" && hpc_visit_scratch; }

# As hpc_describe, for one output. Of what was there before, a leftover is listed as "old", and an input not at all.
hpc_list_output() {
    local hpc_facts hpc_path hpc_kind hpc_takes=${hpc_outputs[$1]:1:1}
    if [ "${#hpc_before[@]}" = 0 ] || [ "$hpc_takes" = a ]; then
        hpc_describe_output "$1"
        return
    fi
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' hpc_path; do
        hpc_remember link "$hpc_facts" "$hpc_path"
        hpc_kind=${hpc_before[$hpc_key]:-${hpc_before["$hpc_facts $hpc_path"]}}
        case $hpc_kind:$hpc_takes in
        :? | leftover:l) printf '%s\0' "$1" "$hpc_facts" "$hpc_path" ;;
        leftover:n) [[ $hpc_facts = d* ]] || printf '%s\0' old "$1" '' ;;
        *) [ "$hpc_path" != "./${hpc_outputs[$1]:2}" ] || [[ $hpc_facts = d* ]] || printf '%s\0' input "$1" '' ;;
        esac
    done < <(hpc_describe_output "$1")
}

hpc_has_output() {
    local hpc_facts
    [ "${#hpc_before[@]}" != 0 ] || [ ! -f "./${hpc_outputs[$1]:2}" ] || return 0
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' _; do
        [[ $hpc_facts != f* ]] || return 0
    done < <(hpc_list_output "$1")
    return 1
}

hpc_has_outputs() {
    local hpc_at
    for hpc_at in "${!hpc_outputs[@]}"; do
        [ "${hpc_outputs[hpc_at]:0:1}" = '?' ] || hpc_has_output "$hpc_at" || return
    done
}

hpc_list_all() {
    local hpc_at
    [ -z "$hpc_listed" ] || { cat "$hpc_listed"; return; }
    for hpc_at in "${!hpc_outputs[@]}"; do hpc_list_output "$hpc_at"; done
}

# The end of the exit record. It stops a little beyond the longest list that is read.
hpc_list_outputs() {
    local hpc_path hpc_at=0
    [ -z "$hpc_problem" ] || printf '%s\0' problem '' "${hpc_problem#* }"
    if [ "$hpc_code" != 0 ] && [ -s "$hpc_job/links" ]; then
        while IFS= read -r -d '' hpc_path && ((++hpc_at < 600)); do
            ((hpc_at % 6 != 5)) || printf '%s\0' link '' "$hpc_path"
        done <"$hpc_job/links"
    fi
    [ "${#hpc_outputs[@]}" = 0 ] || hpc_list_all | head -c 4300000
}

hpc_inputs_are_intact() {
    if [ -n "$hpc_problem" ]; then
        [[ $hpc_problem != changed_input* ]]
    elif ! hpc_links_are_intact; then
        hpc_problem="changed_input its input $hpc_changed is a link, whose target changed while it ran."
        hpc_problem+=' Give that input "mode": "copy"'
        return 1
    elif [ -n "$hpc_mine" ] && [ -e "$hpc_job/as-placed" ] && ! hpc_shared_are_intact "$hpc_mine"; then
        hpc_problem="changed_input its input $hpc_changed, which other jobs in $PWD have too, changed while it ran."
        hpc_problem+=' Give each its own working_dir'
        return 1
    fi
}

# Copies its outputs, the smallest first and up to so many bytes, since the next job in the folder may change them.
hpc_keep_outputs() {
    local hpc_room=$1 hpc_facts hpc_path hpc_size hpc_into=$hpc_job/kept.$HOSTNAME-$$
    [ "${#hpc_outputs[@]}" != 0 ] && mkdir "$hpc_into" || return 0
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' hpc_path; do
        [[ $hpc_facts != [fd]* ]] || printf '%s\0' "$hpc_facts $hpc_path"
    done < <(hpc_list_all) >"$hpc_job/wrote"
    sort -z -k 2,2n "$hpc_job/wrote" | while IFS= read -r -d '' hpc_facts; do
        hpc_size=${hpc_facts#f }
        [[ $hpc_facts != f* ]] || ((hpc_room -= ${hpc_size%% *}, hpc_room < 0)) || printf '%s\0' "./${hpc_facts#* ./}"
    done | xargs -0 -r cp -Lp --parents -t "$hpc_into"
    chmod -R u+w "$hpc_into"
    mv -T "$hpc_into" "$hpc_job/kept" || rm -rf "$hpc_into"
} 2>/dev/null

# hpc_give KEY PATTERN BYTES notes how the files are that other jobs take. Out of a working_dir, up to so many bytes of
# them are copied.
hpc_give() {
    local hpc_base=. hpc_into=$hpc_job/given/$1.$HOSTNAME-$$ hpc_from hpc_last=/ hpc_large=$((2 ** 62)) hpc_many=$((2 ** 62))
    hpc_match "$2"
    [ "${#hpc_matches[@]}" != 0 ] && mkdir -p "$hpc_job/stamps" || return
    if [ -n "$hpc_dir" ] && hpc_for_matches du -skL | awk -v most="$3" '{ sum += $1 } END { exit sum * 1024 > most }'; then
        for hpc_from in "${hpc_matches[@]}"; do
            [[ $hpc_from != "$hpc_last"/* ]] || continue
            hpc_last=${hpc_from%/}
            mkdir -p "$hpc_into/${hpc_last%/*}" && hpc_copy "$hpc_last" "$hpc_into/$hpc_last" || hpc_last=''
            [ -n "$hpc_last" ] || break
        done
        { [ -n "$hpc_last" ] && mv -T "$hpc_into" "$hpc_job/given/$1"; } || rm -rf "$hpc_into"
        [ ! -d "$hpc_job/given/$1" ] || hpc_base=$hpc_job/given/$1
    fi
    hpc_stamp "$hpc_base" "$2" >"$hpc_job/stamps/$1.$HOSTNAME-$$" && mv -f "$hpc_job/stamps/$1"{".$HOSTNAME-$$",}
} 2>/dev/null

# For the last of a job's members to end.
hpc_set_aside() {
    local hpc_at
    # A job that is being stopped has only seconds.
    [ -z "$hpc_dir" ] || [ -z "$hpc_group" ] || hpc_keep_outputs $((hpc_code == 0 || hpc_keep < 2 ** 24 ? hpc_keep : 2 ** 24))
    for ((hpc_at = 0; hpc_code == 0 && hpc_at < ${#hpc_taken[@]}; hpc_at += 3)); do hpc_give "${hpc_taken[@]:hpc_at:3}"; done
}
