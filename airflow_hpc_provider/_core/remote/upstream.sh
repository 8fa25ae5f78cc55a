# shellcheck shell=bash disable=SC2154,SC2034
# Places an earlier task's files, which are on this cluster. inputs.sh sources this, and then the calls of these
# functions that staging/fetching.py has written. Relative paths start from hpc_into.

hpc_folders() { (cd "$hpc_into" && mkdir -p "$@"); }

# hpc_fetch PATH FILE... PATH is a folder if it ends in a slash. What is there may be a link to the file itself.
hpc_fetch() {
    local hpc_to=$hpc_into/$1
    shift
    hpc_find_reflink
    cp -Lp "$hpc_reflink" --remove-destination "$@" "$hpc_to" || hpc_uncopied=1
}

# A file is read-only once any job has linked it.
hpc_modes() { (cd "$hpc_into" && chmod "$@") || hpc_uncopied=1; }

# hpc_borrow PATH FILE PROTECT links to a file. Only what is in a stage folder is made read-only: the rest is the user's.
hpc_borrow() {
    [ "$3" = 0 ] || [ ! -w "$2" ] || chmod a-w "$2"
    hpc_guard=("$(hpc_stamp "${2%/*}" "${2##*/}")" "${2%/*}" "${2##*/}" /dev/null)
    hpc_place_for "$1" && hpc_link "$2" "$hpc_to" || hpc_uncopied=1
}

# hpc_expect "SIZE SECONDS ..." FILE... comes last, so that it also sees a change while the files were copied.
hpc_expect() {
    local hpc_file hpc_said hpc_facts=$1
    shift
    hpc_said=$(stat -Lc '%s %Y' "$@" 2>/dev/null)
    [ "${hpc_said//$'\n'/ }" != "$hpc_facts" ] || return 0
    for hpc_file; do
        hpc_said=$(stat -Lc '%s %Y' "$hpc_file" 2>/dev/null) ||
            hpc_fail changed_input "its input $hpc_file, from an earlier task, is not there on $HOSTNAME. Has it been purged?"
        [[ "$hpc_facts " = "$hpc_said "* ]] ||
            hpc_fail changed_input "its input $hpc_file has changed since the task that made it ended"
        hpc_facts=${hpc_facts#"$hpc_said "}
    done
}
