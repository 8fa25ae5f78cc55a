# shellcheck shell=bash disable=SC2154,SC2034,SC1091
# Readies a job's working folder: places its inputs, and notes what was there before it. payload.sh sources this in a
# subshell. In the job's folder it leaves:
#
#   staged    the inputs have been placed, from parents' files with these stamps
#   links     for each link: its target's stamp, what that is of, the mark of a change, its path and its target
#   before    the files that match an output and are not the job's work

. "$hpc_revision/files.sh"

hpc_fail() {
    [ -e "$hpc_prefix.problem" ] || printf '%s %s' "$1" "$2" >"$hpc_prefix.problem"
    echo "airflow-hpc: $2" >&2
    exit 1
}

hpc_make_way() {
    local hpc_number=1
    while [ -e "$1.~$hpc_number~" ] || [ -L "$1.~$hpc_number~" ]; do hpc_number=$((hpc_number + 1)); done
    mv -T "$1" "$1.~$hpc_number~"
}

# Sets hpc_to, a free place for the input with this path.
hpc_place_for() {
    hpc_to=$hpc_into/$1
    [ -d "${hpc_to%/*}" ] || mkdir -p "${hpc_to%/*}" || return
    [[ ! -e $hpc_to && ! -L $hpc_to ]] || hpc_make_way "$hpc_to"
}

# hpc_link TARGET PATH. Only what is in a stage folder is made read-only: the rest is the user's.
hpc_link() {
    local hpc_target
    hpc_target=$(readlink -f "$1")
    if [[ -n $hpc_giver && $hpc_target = "$(readlink -f "$hpc_giver")"/* ]]; then
        : >"$hpc_giver/protected" && find "$hpc_target" ! -type l -perm -200 -exec chmod a-w {} +
    fi
    ln -s "$hpc_target" "$2" && printf '%s\0' "${hpc_guard[@]}" "${2#"$hpc_into"/}" "$hpc_target" >>"$hpc_job/links"
}

hpc_set_mode_and_time() {
    chmod "$1" "$3" && { [ "$2" = - ] || touch -d "@$2" "$3" 2>/dev/null || touch -d "@${2%.*}" "$3"; }
}

# An upload may lie in pieces, which this file then lists.
hpc_find_pieces() { hpc_pieces=$hpc_revision/pieces/${1##*/} && [ -e "$hpc_pieces" ]; }

hpc_read_pieces() { (cd "$hpc_revision/../../blobs" && xargs cat) <"$hpc_pieces"; }

hpc_copy_upload() { if hpc_find_pieces "$1"; then hpc_read_pieces >"$2"; else hpc_cp "$1" "$2"; fi; }

# Pieces from the cache have the times with which they were first sent. The fields are as in staging/input_pieces.py.
hpc_correct_times() {
    local hpc_field hpc_time hpc_paths=()
    while IFS= read -r -d '' hpc_field || [ "${#hpc_paths[@]}" != 0 ]; do
        if [[ ${#hpc_paths[@]} = 500 || (${#hpc_paths[@]} != 0 && $hpc_field != ./*) ]]; then
            touch -c -d "$hpc_time" "${hpc_paths[@]}" 2>/dev/null || touch -c -d "${hpc_time%.*}" "${hpc_paths[@]}" || return
            hpc_paths=()
        fi
        if [[ $hpc_field = ./* ]]; then hpc_paths+=("$1/$hpc_field"); else hpc_time=$hpc_field; fi
    done <"$hpc_pieces.times"
}

hpc_untar() {
    hpc_find_pieces "$1" || { tar -xpo -f "$1" -C "$2"; return; }
    set -o pipefail
    hpc_read_pieces | tar -xpo -f - -C "$2" && { [ ! -e "$hpc_pieces.times" ] || hpc_correct_times "$2"; }
}

# tar remarks on each file that is newer than this node's clock, which is no fault.
hpc_extract() {
    local hpc_said
    { [ -d "$2" ] || mkdir -p "$2"; } && hpc_said=$(hpc_untar "$1" "$2" 2>&1) && return
    echo "$hpc_said" >&2
    return 1
}

# The first job to link an upload leaves the stamp by which all jobs check it.
hpc_seal() {
    hpc_stamp "${1%/*}" "${1##*/}" >"$1.$hpc_own" || return
    mv -n "$1.$hpc_own" "$1.stamp" 2>/dev/null
    rm -f "$1.$hpc_own"
}

hpc_link_upload() {
    local hpc_stamp
    read -r hpc_stamp <"$1.stamp" && hpc_guard=("$hpc_stamp" "${1%/*}" "${1##*/}" "$1.changed") || return
    hpc_place_for "$2" && hpc_link "$1" "$hpc_to"
}

# hpc_link_file BLOB PATH MODE TIME
hpc_link_file() {
    [ -e "$1.stamp" ] || { hpc_set_mode_and_time "$3" "$4" "$1" && hpc_seal "$1"; } || return
    hpc_link_upload "$1" "$2"
}

# hpc_grow ARCHIVE FOLDER unpacks a folder that jobs link to, with its large files, which hpc_parts has.
hpc_grow() {
    local hpc_at hpc_into=$2
    [ ! -e "$2.stamp" ] || return 0
    [ ! -d "$2" ] || { chmod -R u+w "$2" && rm -rf "$2"; }
    hpc_extract "$1" "$2" || return
    for ((hpc_at = 0; hpc_at < ${#hpc_parts[@]}; hpc_at += 4)); do hpc_link_file "${hpc_parts[@]:hpc_at:4}" || return; done
    hpc_require_intact_links
    chmod -R a-w "$2" && hpc_seal "$2"
}

hpc_require_intact_links() {
    hpc_links_are_intact || hpc_fail changed_input "its input $hpc_changed has been changed by a job that had a link to it"
}

# The rows of a bundle are described in staging/bundles.py.
hpc_unpack() {
    local hpc_how hpc_blob hpc_path hpc_words hpc_giver='' hpc_parts=() hpc_into=$hpc_into
    [ -e "$hpc_revision/bundles/$1" ] || { hpc_extract "$hpc_revision/blobs/$1-0.tar" "$hpc_into"; return; }
    while IFS= read -r -d '' hpc_how && IFS= read -r -d '' hpc_blob && IFS= read -r -d '' hpc_path; do
        # shellcheck disable=SC2206
        hpc_words=($hpc_how) hpc_blob=$hpc_revision/$hpc_blob
        case ${hpc_words[0]} in
        aside) hpc_into=$hpc_job/values && mkdir -p "$hpc_into" ;;
        tar) hpc_extract "$hpc_blob" "$hpc_into" ;;
        copy)
            hpc_place_for "$hpc_path" && hpc_copy_upload "$hpc_blob" "$hpc_to" &&
                hpc_set_mode_and_time "${hpc_words[@]:1}" "$hpc_to"
            ;;
        link) hpc_link_file "$hpc_blob" "$hpc_path" "${hpc_words[@]:1}" ;;
        fetch)
            # shellcheck disable=SC1090
            . "$hpc_revision/upstream.sh" && . "$hpc_blob"
            ;;
        part) hpc_parts+=("$hpc_blob" "$hpc_path" "${hpc_words[@]:1}") ;;
        tree)
            [ -e "${hpc_blob%.tar}.stamp" ] || (
                mkdir -p "${hpc_blob%/*}"
                hpc_lock "$hpc_blob.lock" "$hpc_job$hpc_member" hpc_may_still_work || exit
                trap 'rm -f "$hpc_blob.lock"' EXIT
                hpc_grow "$hpc_blob" "${hpc_blob%.tar}"
            ) && hpc_parts=() && hpc_link_upload "${hpc_blob%.tar}" "$hpc_path"
            ;;
        esac || return
    done <"$hpc_revision/bundles/$1"
}

# hpc_take SLOT WORKING_DIR KEY SOURCE PATH INTO LARGE MANY places a job's file or, with - for a slot, links any that
# is on the cluster. The matches of a glob keep their paths below its last fixed folder, in INTO.
hpc_take() {
    local hpc_large=$7 hpc_many=$8 hpc_expected hpc_from hpc_path hpc_fixed hpc_matches=() hpc_last=/ hpc_giver=
    if [ "$1" = - ]; then
        [ -e "$4" ] || hpc_fail exit_code "the input $4 is not there"
        [ ! "$4" -ef "./$5" ] || return 0
        hpc_place_for "$5" || return
        if ((hpc_large)); then hpc_copy "$4" "$hpc_to"; else ln -s "$(readlink -f "$4")" "$hpc_to"; fi
        return
    fi
    hpc_find_given "${hpc_job%/*}/$1" "$3" "$2"
    CDPATH='' cd -- "$hpc_base" 2>/dev/null && { hpc_match "$4"; cd "$hpc_here" || return; }
    [ "${#hpc_matches[@]}" != 0 ] || hpc_fail exit_code "the input $hpc_base/$4 is not there"
    if ! read -r hpc_expected 2>/dev/null <"$hpc_stamped"; then
        hpc_expected=$(hpc_stamp "$hpc_base" "$4")
        mkdir -p "${hpc_stamped%/*}" && echo "$hpc_expected" >"$hpc_stamped.$hpc_own" && mv -f "$hpc_stamped"{".$hpc_own",}
    fi
    hpc_guard=("$hpc_expected" "$hpc_base" "$4" "$hpc_giver/changed") hpc_stamps+="$1 $hpc_expected;"
    hpc_fixed=./${4%%[*?[]*}
    for hpc_from in "${hpc_matches[@]}"; do
        [[ $hpc_from != "$hpc_last"/* ]] || continue
        hpc_last=${hpc_from%/} hpc_path=$5
        [ "$hpc_from" = "./$4" ] || hpc_path=$6/${hpc_last#"${hpc_fixed%/*}"/} hpc_path=${hpc_path#./}
        if [ "$hpc_base/$hpc_last" -ef "./$hpc_path" ]; then
            # The jobs work in one folder, to which others may have added since.
            [ ! -d "./$hpc_path" ] || hpc_expected=''
            hpc_in_place+=("./$hpc_path")
        else
            hpc_place_for "$hpc_path" && hpc_copy "$hpc_base/$hpc_last" "$hpc_to" || return
        fi
    done
    [ -z "$hpc_expected" ] || [ "$(hpc_stamp "$hpc_base" "$4")" = "$hpc_expected" ] || {
        : >"$hpc_giver/changed"
        hpc_fail changed_input "its input $hpc_base/$4 has changed since the job that made it ended"
    }
}

# hpc_place_inputs 1 places those that hpc_shared names, and 0 the others. Uploads come last, and so may lie in a
# parent's folder.
hpc_place_inputs() {
    local hpc_at hpc_bundle hpc_word hpc_row hpc_taking=hpc_take
    ((${#hpc_links[@]} <= 8)) || { . "$hpc_revision/gathering.sh" && hpc_taking=hpc_take_soon; }
    for ((hpc_at = 0; hpc_at < ${#hpc_links[@]}; hpc_at += 8)); do
        [ -z "${hpc_left_out[${hpc_links[hpc_at]}]}" ] || continue
        # Not by a slice, which would take as long as the whole array.
        hpc_row=()
        for hpc_word in {0..7}; do hpc_row+=("${hpc_links[hpc_at + hpc_word]}"); done
        [[ " $hpc_shared " = *" $((hpc_at / 8)) "* ]]
        (($? == $1)) || "$hpc_taking" "${hpc_row[@]}" || return
    done
    [ "$hpc_taking" = hpc_take ] || hpc_take_batch || return
    for hpc_bundle in "${hpc_inputs[@]}"; do
        [[ " $hpc_shared " = *" $hpc_bundle "* ]]
        (($? == $1)) || hpc_unpack "$hpc_bundle" || return
    done
}

# Inputs are placed once, since a later attempt may have turned one into a checkpoint; again only if they are wrong.
hpc_is_staged() {
    local hpc_at hpc_stamp hpc_noted=()
    local -A hpc_known=()
    # The first stage folders marked links apart.
    [[ -e $hpc_job/staged || -e $hpc_job/linked ]] && hpc_links_are_intact || return
    IFS=';' read -r -a hpc_noted 2>/dev/null <"$hpc_job/staged"
    for hpc_stamp in "${hpc_noted[@]}"; do hpc_known[$hpc_stamp]=1; done
    for ((hpc_at = 0; hpc_at < ${#hpc_links[@]}; hpc_at += 8)); do
        [ -z "${hpc_left_out[${hpc_links[hpc_at]}]}" ] || continue
        hpc_find_given "${hpc_job%/*}/${hpc_links[hpc_at]}" "${hpc_links[hpc_at + 2]}" ''
        ! read -r hpc_stamp 2>/dev/null <"$hpc_stamped" || [ -n "${hpc_known["${hpc_links[hpc_at]} $hpc_stamp"]}" ] || return
    done
}

hpc_could_match() {
    local hpc_output
    for hpc_output in "${hpc_outputs[@]}"; do
        hpc_match "${hpc_output:2}"
        [ "${#hpc_matches[@]}" = 0 ] || return 0
    done
    return 1
}

# Sets hpc_found, by which hpc_note_what_was_there tells the inputs from what lay in the folder.
hpc_look_around() {
    local hpc_facts hpc_path
    hpc_could_match || return 0
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' hpc_path; do
        hpc_found["$hpc_facts $hpc_path"]=leftover
    done < <(hpc_describe_outputs)
    [ ! -e "$hpc_job/wrote" ] || while IFS= read -r -d '' hpc_path; do hpc_found[$hpc_path]=own; done <"$hpc_job/wrote"
}

hpc_note_what_was_there() {
    local hpc_facts hpc_path hpc_kind hpc_above hpc_pause=''
    hpc_could_match || return 0
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' hpc_path; do
        hpc_kind=${hpc_found["$hpc_facts $hpc_path"]:-input} hpc_above=${hpc_path/#.\/.\//./}
        [[ $hpc_kind = input || ($hpc_kind = leftover && -n $hpc_dir) ]] || continue
        [ -z "${hpc_placed[$hpc_above]}" ] || hpc_kind=input
        # The scheduler has made a script's own logs for it.
        [[ ! $hpc_path -ef /dev/fd/6 && ! $hpc_path -ef /dev/fd/2 ]] || continue
        while [[ $hpc_kind = input && $hpc_above = */* ]]; do
            [ ! -L "$hpc_above" ] || hpc_kind='link'
            hpc_above=${hpc_above%/*}
        done
        hpc_remember "$hpc_kind" "$hpc_facts" "$hpc_path"
        printf '%s\0' "$hpc_kind" "$hpc_key"
        [[ ${hpc_facts##* } =~ \.0*[1-9] ]] && hpc_pause=0.02 || hpc_pause=${hpc_pause:-1}
    done < <(hpc_describe_outputs) 6>&1 >>"$hpc_job/before"
    # A write within the same tick of the file system would leave no trace.
    [ -z "$hpc_pause" ] || sleep "$hpc_pause"
}

hpc_stage() {
    local hpc_into=. hpc_stamps='' hpc_bundle hpc_in_place=()
    local -A hpc_found=() hpc_placed=()
    [[ ! -e $hpc_job/staged && ! -e $hpc_job/linked && ! -e $hpc_job/links ]] || rm -f "$hpc_job"/{staged,linked,links}
    if [ -n "$hpc_dir" ]; then hpc_stage_beside_others; else hpc_place_inputs 0; fi || return
    hpc_require_intact_links
    hpc_note_what_was_there
    # What its earlier slices wrote, where each starts in a new folder.
    hpc_into=.
    for hpc_bundle in "${hpc_carried[@]}"; do hpc_unpack "$hpc_bundle" || return; done
    hpc_into=$hpc_job/source
    [ -z "$hpc_source" ] || hpc_unpack "$hpc_source" || return
    echo "$hpc_stamps" >"$hpc_job/staged"
}

# Waits for a lock, which is a link to its holder's name. One whose holder fails the test $3 is broken.
hpc_lock() {
    local hpc_holder hpc_last='' hpc_turns=0 hpc_pause=0
    until ln -sn "$2" "$1" 2>/dev/null; do
        hpc_holder=$(readlink "$1") || [ -w "${1%/*}" ] || return
        [ "$hpc_holder" != "$2" ] || return 0
        [ "$hpc_holder" = "$hpc_last" ] || hpc_last=$hpc_holder hpc_turns=0
        if ((++hpc_turns % 50 == 0)) && ! "$3" "$hpc_holder" && [ "$(readlink "$1")" = "$hpc_holder" ]; then rm -f "$1"; fi
        # The longer the wait, the more there are that wait.
        hpc_pause=$((hpc_pause < 400 ? hpc_pause + 10 : hpc_pause))
        printf -v hpc_holder '0.%03d' $((RANDOM % hpc_pause + 1))
        sleep "$hpc_holder"
    done
}

hpc_may_still_work() { ((hpc_turns < 18000)); }

hpc_here=$PWD hpc_own=$HOSTNAME-$$ hpc_first=1 hpc_giver='' hpc_top='' hpc_followed='' hpc_prefix=${0%.payload}
[ -z "$hpc_dir" ] || . "$hpc_revision/working_dir.sh"
# The parents that a job gathers from, and that have failed.
declare -A hpc_left_out=()
if [ -n "$hpc_gathers" ]; then
    read -r -a hpc_slots <"$hpc_job/left-out" || hpc_fail exit_code "the list of its failed parents is not in $hpc_job"
    for hpc_slot in "${hpc_slots[@]}"; do hpc_left_out[$hpc_slot]=1; done
fi
# The parts of a script's own array, or a job's nodes, share the folder. The first to come readies it.
if [ -n "$hpc_member" ]; then
    if [ ! -e "$hpc_job/$HPC_ATTEMPT.ready" ]; then
        hpc_lock "$hpc_job/$HPC_ATTEMPT.lock" "$hpc_member" hpc_may_still_work || exit 1
        trap 'rm -f "$hpc_job/$HPC_ATTEMPT.lock"' EXIT
    fi
    [ ! -e "$hpc_job/$HPC_ATTEMPT.ready" ] || hpc_first=''
fi

if [[ -n $hpc_first && (-d $hpc_job/stamps || -d $hpc_job/kept) ]]; then
    [ ! -e "$hpc_job/protected" ] || chmod -R u+w "$hpc_job"
    rm -rf "$hpc_job"/{stamps,given,kept,changed,protected}
fi
if [ -z "$hpc_first" ] || { hpc_is_staged && { [ -z "$hpc_dir" ] || hpc_is_undisturbed; }; }; then
    [ -z "$hpc_dir" ] || { hpc_claim && hpc_unlock; }
else
    hpc_stage
fi || hpc_fail exit_code "its inputs could not be placed in $hpc_here; is the disk full?"
[ -z "$hpc_member" ] || : >"$hpc_job/$HPC_ATTEMPT.ready"
