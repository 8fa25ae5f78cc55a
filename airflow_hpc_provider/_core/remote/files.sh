# shellcheck shell=bash disable=SC2154,SC2034
# Finds, describes and copies a job's files. It is sourced before a job, after it, and to check what can be reused.

shopt -s nullglob globstar

# Sets hpc_matches to what a path or glob names in this folder.
hpc_match() {
    local IFS=
    # shellcheck disable=SC2206
    if [ -e "./$1" ]; then hpc_matches=("./$1"); else hpc_matches=(./$1); fi
    [ "${hpc_matches[0]}" != "./$1" ] || [ -e "./$1" ] || hpc_matches=()
}

# Calls a command with some of hpc_matches at a time, for as long as somebody reads what it prints.
hpc_for_matches() {
    local hpc_path hpc_some=()
    # Not by slices, each of which would take as long as the whole array.
    for hpc_path in "${hpc_matches[@]}"; do
        hpc_some+=("$hpc_path")
        ((${#hpc_some[@]} == 500)) || continue
        "$@" "${hpc_some[@]}" || (($? < 128)) || return
        hpc_some=()
    done
    [ "${#hpc_some[@]}" = 0 ] || "$@" "${hpc_some[@]}" || (($? < 128))
}

# hpc_describe NUMBER PATH... prints three fields for each file and folder below the paths: that number,
# "type size mode mtime inode ctime", and its path. Only GNU find can do so without a process for each.
hpc_describe() {
    local hpc_number=$1 hpc_file hpc_type
    shift
    set -- "$@" -name '.airflow-hpc-*' -prune -o '(' -type f -o -type d ')'
    find -L "$@" -printf "$hpc_number"'\0%y %s %m %T@ %i %C@\0%p\0' && return
    (($? < 128)) || return 141
    ! find /dev/null -printf '' || return 0
    find -L "$@" -print0 | while IFS= read -r -d '' hpc_file; do
        if [ -d "$hpc_file" ]; then hpc_type=d; else hpc_type=f; fi
        printf '%s\0' "$hpc_number" "$hpc_type $(stat -Lc '%s %a %Y %i %Z' "$hpc_file")" "$hpc_file"
    done
} 2>/dev/null

hpc_describe_output() {
    hpc_match "${hpc_outputs[$1]:2}"
    hpc_for_matches hpc_describe "$1"
}

hpc_describe_outputs() {
    local hpc_at
    for hpc_at in "${!hpc_outputs[@]}"; do hpc_describe_output "$hpc_at"; done
}

# hpc_remember KIND FACTS PATH sets hpc_key, which is the same for a file that has not been written since. The ctime
# of a linked input is left out, since another job may be making it read-only.
hpc_remember() {
    local hpc_words
    # shellcheck disable=SC2206
    hpc_words=($2)
    if [ "$1" = link ]; then hpc_key="${hpc_words[1]} ${hpc_words[3]} ${hpc_words[4]} $3"; else hpc_key="$2 $3"; fi
}

hpc_sizes_and_times() { TZ=UTC0 find -L "$@" -type f -exec stat -Lc '%n %s %y' {} + -o -print; }

# hpc_stamp FOLDER PATTERN prints what changes with the name, size or time of anything that the pattern matches.
hpc_stamp() {
    (CDPATH='' cd -- "$1" && hpc_match "$2" && hpc_for_matches hpc_sizes_and_times) 2>/dev/null | LC_ALL=C sort | cksum
}

# hpc_find_given JOB_FOLDER KEY WORKING_DIR sets hpc_base, from where a job's files are taken, and hpc_stamped, which
# is the file that says how they were when it ended.
hpc_find_given() {
    hpc_giver=$1
    [ ! -L "$1/reused" ] || hpc_giver=$1/reused
    hpc_base=$hpc_giver/given/$2 hpc_stamped=$hpc_giver/stamps/$2
    [ -d "$hpc_base" ] || hpc_base=${3:-$hpc_giver/work}
}

# Sets hpc_reflink to the option by which cp clones a file, or to a harmless one if this cp has none.
hpc_find_reflink() {
    [ -n "$hpc_reflink" ] || { cp --reflink=auto --version >/dev/null 2>&1 && hpc_reflink=--reflink=auto; } || hpc_reflink=-p
}

hpc_cp() {
    hpc_find_reflink
    cp -p "$hpc_reflink" "$@" || return
    hpc_unprotect "${!#}"
}

# What has been linked is read-only, and its copies must not be.
hpc_unprotect() { [[ ! -e $hpc_giver/protected && -z $hpc_followed ]] || chmod -R u+w "$1"; }

# hpc_copy FROM TO copies a file or folder so that nothing in the copy leads back to the original. What has $hpc_large
# bytes, or $hpc_many files, goes to hpc_link instead.
hpc_copy() {
    local hpc_from=$1 hpc_top=$hpc_top hpc_followed=$hpc_followed hpc_count hpc_bytes hpc_others hpc_entry
    if [ -L "$1" ]; then
        hpc_from=$(readlink -f "$1")
        if [ ! -e "$1" ] || [[ -n $hpc_top && $hpc_from/ = "$hpc_top"/* && $(readlink "$1") != /* ]]; then
            cp -P "$1" "$2"
            return
        fi
        # A link that leads to a folder above it would be copied for ever.
        if [[ $(readlink -f "${1%/*}")/ = "$hpc_from"/* || $hpc_followed = ........ ]]; then
            ln -s "$hpc_from" "$2"
            return
        fi
        hpc_top='' hpc_followed+=.
    fi
    if [ ! -d "$hpc_from" ]; then
        if (($(stat -c %s "$hpc_from") < hpc_large)); then hpc_cp "$hpc_from" "$2"; else hpc_link "$hpc_from" "$2"; fi
        return
    fi
    [ -n "$hpc_top" ] || hpc_top=$(readlink -f "$hpc_from")
    # A link's raw mode begins with "a".
    read -r hpc_count hpc_bytes hpc_others < <(
        find "$hpc_from" '(' -type f -o -type l ')' -exec stat -c '%s %f' {} + | awk -v large="$hpc_large" '
            $2 ~ /^a/ || $1 >= large { others++; next } { bytes += $1 } END { printf "%d %.0f %d", NR, bytes, others }'
    )
    if ((hpc_bytes >= hpc_large || hpc_count >= hpc_many)); then
        hpc_link "$hpc_from" "$2"
    elif ((hpc_others == 0)); then
        hpc_cp -R "$hpc_from" "$2"
    else
        mkdir "$2" || return
        while IFS= read -r -d '' hpc_entry; do hpc_copy "$hpc_entry" "$2/${hpc_entry##*/}" || return; done < <(
            find "$hpc_from" -mindepth 1 -maxdepth 1 ! '(' -type f -size "-${hpc_large}c" ')' -print0
        )
        find "$hpc_from" -mindepth 1 -maxdepth 1 -type f -size "-${hpc_large}c" -exec cp -p -t "$2" {} + &&
            chmod "$(stat -c %a "$hpc_from")" "$2" && touch -r "$hpc_from" "$2" || return
        hpc_unprotect "$2"
    fi
}

# Whether the targets of the job's links are as they were. Otherwise hpc_changed is the path of one that is not.
hpc_links_are_intact() {
    local hpc_expected hpc_base hpc_pattern hpc_mark hpc_last=''
    [ -s "$hpc_job/links" ] || return 0
    while IFS= read -r -d '' hpc_expected && IFS= read -r -d '' hpc_base && IFS= read -r -d '' hpc_pattern &&
        IFS= read -r -d '' hpc_mark && IFS= read -r -d '' hpc_changed && IFS= read -r -d '' _; do
        [ "$hpc_base/$hpc_pattern" != "$hpc_last" ] || continue
        hpc_last=$hpc_base/$hpc_pattern
        [ "$(hpc_stamp "$hpc_base" "$hpc_pattern")" = "$hpc_expected" ] || { : >"$hpc_mark"; return 1; }
    done <"$hpc_job/links"
}
