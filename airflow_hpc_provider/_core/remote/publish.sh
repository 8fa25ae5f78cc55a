# shellcheck shell=bash disable=SC2154
# Copies outputs into a publish_to, which is the current folder, on the login node. staging/publish_target.py calls
# these. Records are below $hpc_records, and files wait in $hpc_drafts, which is in it, until they are whole.

shopt -s nullglob
hpc_near=.airflow-hpc-${hpc_drafts##*-}
declare -A hpc_renames=()

hpc_each() { [ "$#" = 0 ] || printf '%s\0' "$@"; }

# A long copy says nothing, and the connection would take that for an outage.
hpc_keep_talking() {
    local hpc_self=$BASHPID
    while sleep 0.5 >/dev/null && kill -0 "$hpc_self"; do echo; done 2>/dev/null &
    hpc_talker=$!
    trap 'kill "$hpc_talker" 2>/dev/null' EXIT
}

# hpc_read ANCHOR... prints the anchor, name and text of each record.
hpc_read() {
    local hpc_anchor hpc_file hpc_text
    for hpc_anchor; do
        for hpc_file in "$hpc_records/$hpc_anchor"/by-*.json; do
            hpc_text=''
            [ ! -f "$hpc_file" ] || IFS= read -r -d '' hpc_text <"$hpc_file"
            printf '%s\0' "$hpc_anchor" "${hpc_file##*/}" "$hpc_text"
        done
    done
}

# hpc_write PATH TEXT. A new record needs no rename, since a part of it counts as none.
hpc_write() {
    if [ -e "$1" ]; then
        printf %s "$2" >"$1.$$" && mv -f "$1.$$" "$1" && return
        rm -f "$1.$$"
    else
        printf %s "$2" >"$1" && return
        rm -f "$1"
    fi
    exit 1
}

hpc_stamps() {
    # shellcheck disable=SC2016
    hpc_each "$@" | xargs -0 -r sh -c 'find -L "$@" -prune -printf "%p\\0%s\\0%T@\\0"' sh 2>/dev/null
    return 0
}

# What a kill has left of this stage's drafts goes at once, and of any other's after a week.
hpc_begin() {
    find "$hpc_records" -maxdepth 1 -name '.drafts-*' '(' -path "${hpc_drafts%-*}-*" -o -mtime +7 ')' \
        -exec rm -rf {} + 2>/dev/null
    mkdir -p "$hpc_records" && mkdir -m 700 "$hpc_drafts"
}

# hpc_copy FOLDER INTO PATH... They take the group that new files get here, as a project's folder expects.
hpc_copy() {
    local hpc_from=$1 hpc_into=$PWD/$2
    shift 2
    (cd "$hpc_from" && hpc_each "$@" | xargs -0 cp -L --reflink=auto --preserve=timestamps --parents -t "$hpc_into")
}

# hpc_back_up PATH STEM [DRAFT], unless the draft is the same.
hpc_back_up() {
    local hpc_number=1
    [ -e "$1" ] && ! cmp -s "$1" "$3" || return 0
    while [ -e "$2.~$hpc_number~" ] || [ -L "$2.~$hpc_number~" ]; do hpc_number=$((hpc_number + 1)); done
    mv -T "$1" "$2.~$hpc_number~"
}

hpc_make_folder() {
    local hpc_above=$1
    [ ! -d "$1" ] || return 0
    until [ -e "$hpc_above" ]; do hpc_above=${hpc_above%/*}; done
    { [ -d "$hpc_above" ] || hpc_back_up "$hpc_above" "$hpc_above"; } && mkdir -p "$1"
}

# Whether a draft gets to this folder by a rename. Otherwise mv would copy it in plain sight. The device does not tell,
# since the projects of one Lustre or GPFS are kept apart too, but a hard link does.
hpc_is_near() {
    if [ -z "${hpc_renames[$1]}" ]; then
        : >"$hpc_drafts/probe" && ln "$hpc_drafts/probe" "$1/$hpc_near" && rm "$1/$hpc_near"
        hpc_renames[$1]=$?
    fi 2>/dev/null
    return "${hpc_renames[$1]}"
}

# hpc_move_as FOLDER NAME DRAFT
hpc_move_as() {
    if hpc_is_near "$1"; then
        mv -fT "$3" "$1/$2"
    elif ! { mv -fT "$3" "$1/$hpc_near" && mv -fT "$1/$hpc_near" "$1/$2"; }; then
        rm -f "$1/$hpc_near"
        return 1
    fi
}

# hpc_move FOLDER DRAFT... for those that keep their names.
hpc_move() {
    local hpc_folder=$1 hpc_draft
    shift
    if ! hpc_is_near "$hpc_folder"; then
        for hpc_draft; do hpc_move_as "$hpc_folder" "${hpc_draft##*/}" "$hpc_draft" || return; done
    elif (($# < 100)); then
        mv -f -t "$hpc_folder" "$@"
    else
        hpc_each "$@" | xargs -0 mv -f -t "$hpc_folder"
    fi
}

# hpc_settle FOLDER MODE TIME. A colleague's folder allows neither.
hpc_settle() { hpc_make_folder "$1" && { { chmod "$2" "$1" && touch -d "@$3" "$1"; } 2>/dev/null || :; }; }
