# shellcheck shell=bash disable=SC2154
# The input cache, on the login node. Its functions are called in a stage folder, with $hpc_work_dir set, and
# $hpc_minutes to how long an unused piece is kept. The pieces and their names are described in staging/input_pieces.py.
#
# A stage has hard links to its pieces, or copies where there are no links. So nothing that happens to the cache can
# harm it, and no lock is needed.

# hpc_busy COMMAND... prints empty lines until the command has ended, so that command_timeout does not end it.
hpc_busy() {
    local hpc_heart hpc_code hpc_said
    (while sleep 1 >/dev/null 2>&1 && echo; do :; done) </dev/null 2>/dev/null &
    hpc_heart=$!
    hpc_said=$("$@")
    hpc_code=$?
    { kill "$hpc_heart" && wait "$hpc_heart"; } 2>/dev/null
    printf '%s\n' "$hpc_said"
    return "$hpc_code"
}

# Sets hpc_cache, and fails if that is not there to be used. Others may have the same work_dir.
hpc_find_cache() {
    hpc_cache=$hpc_work_dir/.inputs-$UID
    [[ -d $hpc_cache && -O $hpc_cache && ! -L $hpc_cache ]]
}

# hpc_pick FOLDER 1 NAMES prints those that are whole in the folder, and with 0 the others.
hpc_pick() {
    [ -n "$3" ] || return 0
    { (cd "$1" && printf '%s\n' "$3" | xargs stat -c '%s %n') 2>/dev/null; printf '%s\n' "$3"; } |
        awk -v whole="$2" 'NF == 2 { size[$2] = $1 } NF == 1 && (index($1, size[$1] "-") == 1) == whole'
}

# hpc_share FROM TO NAMES gives a folder pieces of another. Both paths are absolute.
hpc_share() (
    [ -n "$3" ] && cd "$1" || exit 0
    printf '%s\n' "$3" | xargs ln -f -t "$2" && exit
    hpc_draft=$(mktemp -d "$2/copying.XXXXXX") || exit
    hpc_pick "$2" 0 "$3" | xargs -r cp -t "$hpc_draft" && find "$hpc_draft" -type f -exec mv -f -t "$2" {} +
    rm -rf "$hpc_draft"
) 2>/dev/null

hpc_failed_to_write() { grep -qiE 'quota|space|cannot|wrote only' "$1/.said"; }

# hpc_adopt DRAFT keeps the whole pieces of a transfer, however it ended. After a failed write none is trusted, since
# NFS can report the full size of a file that its server has refused.
hpc_adopt() {
    hpc_failed_to_write "$1" || hpc_pick "$1" 1 "$(ls "$1")" | (cd "$1" && xargs -r mv -f -t ..)
    rm -rf "$1"
} 2>/dev/null

# hpc_receive FOLDER [-z] takes an archive of pieces from standard input. One that is cut off is no failure.
hpc_receive() {
    local hpc_draft hpc_code
    hpc_draft=$(mktemp -d "$1/incoming.XXXXXX") || return
    LC_ALL=C tar -xmo ${2:+"$2"} -b 512 -B -f - -C "$hpc_draft" 2>"$hpc_draft/.said"
    hpc_code=$?
    # On a full disk, tar could not even say so.
    [[ $hpc_code = 0 || -s $hpc_draft/.said ]] || { echo 'tar could not write' >&2 && rm -rf "$hpc_draft" && return 1; }
    head -n 2 "$hpc_draft/.said" >&2
    ! hpc_failed_to_write "$hpc_draft"
    hpc_code=$?
    hpc_adopt "$hpc_draft"
    return "$hpc_code"
}

# hpc_gather FOLDER LIST gives the folder and the cache what the other has of the listed pieces. Prints those that the
# folder has then, and after each piece of an archive the digest of its times.
hpc_gather() {
    local hpc_names hpc_held hpc_draft
    hpc_names=$(<"$2") && mkdir -p "$1" || return
    for hpc_draft in "$1"/incoming.*; do [ ! -d "$hpc_draft" ] || hpc_adopt "$hpc_draft"; done
    hpc_find_cache || { ((hpc_minutes)) && mkdir -m 700 "$hpc_cache" 2>/dev/null; }
    ((hpc_minutes)) && hpc_find_cache || hpc_cache=''
    [ -z "$hpc_cache" ] || hpc_share "$hpc_cache" "$PWD/$1" "$(hpc_pick "$hpc_cache" 1 "$(hpc_pick "$1" 0 "$hpc_names")")"
    hpc_held=$(hpc_pick "$1" 1 "$hpc_names")
    [ -n "$hpc_held" ] || return 0
    [ -z "$hpc_cache" ] || hpc_share "$PWD/$1" "$hpc_cache" "$(hpc_pick "$hpc_cache" 0 "$hpc_held")"
    # They are now as young as if they had been sent, for our eviction and for the site's.
    for hpc_draft in "$1" ${hpc_cache:+"$hpc_cache"}; do
        printf '%s\n' "$hpc_held" | (cd "$hpc_draft" && xargs touch -c) 2>/dev/null
    done
    printf '%s\n' "$hpc_held" | grep -v '[.]tar$'
    printf '%s\n' "$hpc_held" | grep '[.]tar$' | (cd "$1" && xargs -r head -v -c 24) |
        awk '$1 == "==>" { name = $2; next } { print name, $1 }'
    return 0
}

# Prints those of these files that have to be made. One that a job has changed through its link is removed.
hpc_lacking() {
    local hpc_file
    for hpc_file; do
        [ ! -e "$hpc_file.changed" ] || rm -f "$hpc_file" "$hpc_file.stamp" "$hpc_file.changed"
        [ -e "$hpc_file" ] || printf '%s\n' "$hpc_file"
    done
}

# hpc_join FOLDER FILE... makes each file of the folder's pieces, which the lists 0, 1... in it name.
hpc_join() {
    local hpc_folder=$1 hpc_file hpc_at=0
    shift
    for hpc_file; do
        [ -d "${hpc_file%/*}" ] || mkdir -p "${hpc_file%/*}" || return
        [ -e "$hpc_file" ] ||
            { (cd "$hpc_folder" && xargs cat <"$hpc_at" >"joined.$$") && mv -n "$hpc_folder/joined.$$" "$hpc_file"; } || return
        hpc_at=$((hpc_at + 1))
    done
    rm -rf "$hpc_folder"
}

hpc_evict() {
    hpc_find_cache || return 0
    if ((hpc_minutes)); then
        find "$hpc_cache" -mindepth 1 -maxdepth 1 -mmin "+$hpc_minutes" -exec rm -rf {} +
    else
        rm -rf "$hpc_cache"
    fi
}

# Once an hour at most, since it looks at every piece.
hpc_tidy() {
    hpc_find_cache || return 0
    ((hpc_minutes)) && [ -n "$(find "$hpc_cache/.tidied" -mmin "-$((hpc_minutes < 60 ? hpc_minutes : 60))")" ] && return
    : >"$hpc_cache/.tidied"
    hpc_evict
} 2>/dev/null

# The cache must not be why a stage has no room. Fails if it has none to give.
hpc_make_room() {
    hpc_find_cache && [ -n "$(find "$hpc_cache" -type f -name '[0-9]*' -links 1 -print -delete)" ]
} 2>/dev/null
