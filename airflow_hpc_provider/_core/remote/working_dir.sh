# shellcheck shell=bash disable=SC2154,SC2034
# For a job with a working_dir, where there may be the user's files and other jobs.
#
# Jobs that were checked against each other before submission form a group. To be seen by the other groups, a job
# keeps a claim in <work_dir>/.folders/<the folder's checksum>/<group>/. It has these lines, with tabs between fields:
#
#   by HOST PID HEARTBEAT_PID JOB_FOLDER TITLE
#   out PATH [REGEX PREFIX SUFFIX]    an output
#   in PATH                           a file among its inputs
#   shared PATH                       one that another job has too
#   ended                             it did not complete, and may go on later
#   .                                 a heartbeat

hpc_beat=20 hpc_tab=$'\t' hpc_draft=./.airflow-hpc-$HOSTNAME-$$ hpc_mine=''
read -r hpc_host 2>/dev/null </proc/sys/kernel/random/boot_id
hpc_host=${hpc_host:-$HOSTNAME}-$UID-$(readlink /proc/self/ns/pid)
if [ -n "$hpc_group" ]; then
    hpc_claims=$(pwd -P | cksum) hpc_stage_folder=${hpc_job%/*/*}
    hpc_claims=${hpc_stage_folder%/*}/.folders/${hpc_claims/ /-}
    hpc_me=${hpc_stage_folder##*/}.${hpc_job##*/}
    hpc_mine=$hpc_claims/${hpc_stage_folder##*/}.$hpc_group/$hpc_me.$hpc_member
fi

# Takes a claim and then others. Prints "clash", "stale" or "shared", the other claim and a path.
# shellcheck disable=SC2016
hpc_compare='
function covered(side, path, literal,    at, above) {
    for (above = path; ; sub("/?[^/]*$", "", above)) {
        if ((side, above == "" ? "." : above) in outputs && (above == path || !literal)) return 1
        if (above == "") break
    }
    for (at = 1; at <= globs[side] && !literal; at++) if (path ~ regex[side, at]) return 1
}
function judge(    key, own, a, b, witness, path) {
    for (key in outputs) { split(key, own, SUBSEP); if (covered(3 - own[1], own[2])) return own[2] }
    for (a = 1; a <= globs[1]; a++) for (b = 1; b <= globs[2]; b++) {
        witness = length(prefix[1, a]) > length(prefix[2, b]) ? prefix[1, a] : prefix[2, b]
        witness = witness "x" (length(suffix[1, a]) > length(suffix[2, b]) ? suffix[1, a] : suffix[2, b])
        if (witness ~ regex[1, a] && witness ~ regex[2, b]) return witness
    }
    for (path in theirs) if (covered(1, path, path in mine)) return path
    for (path in mine) if (covered(2, path, path in theirs)) return path
}
BEGIN {
    FS = OFS = "\t"
    for (n = 1; n < ARGC; n++) {
        side = n == 1 ? 1 : 2; ended = globs[2] = 0; split("", theirs)
        for (key in outputs) if (key ~ /^2/) delete outputs[key]
        while ((getline <ARGV[n]) > 0) {
            if ($1 == "in") { if (side == 1) mine[$2]; else theirs[$2] }
            if ($1 == "ended") ended = 1
            if ($1 == "out") outputs[side, $2]
            if ($1 == "out" && NF > 2) { at = ++globs[side]; regex[side, at] = $3; prefix[side, at] = $4; suffix[side, at] = $5 }
        }
        close(ARGV[n])
        if (side == 1) continue
        if ((path = judge()) != "") print ended ? "stale" : "clash", ARGV[n], path
        else for (path in theirs) if (path in mine) print ended ? "stale-shared" : "shared", ARGV[n], path
    }
}'

# Sets hpc_title. On another host, only a heartbeat tells a job that runs from one that was killed.
hpc_is_alive() {
    local hpc_where hpc_pid hpc_folder hpc_text hpc_turn
    IFS=$hpc_tab read -r _ hpc_where hpc_pid _ hpc_folder hpc_title 2>/dev/null <"$1" && [ -d "$hpc_folder" ] || return
    [ "$hpc_where" != "$hpc_host" ] || { kill -0 "$hpc_pid" 2>/dev/null; return; }
    hpc_text=$(grep -c '^\.$' "$1")
    for ((hpc_turn = 0; hpc_turn < 3 * hpc_beat; hpc_turn++)); do
        sleep 1
        [ -e "$1" ] && ! grep -qx ended "$1" || return
        [ "$(grep -c '^\.$' "$1")" = "$hpc_text" ] || return 0
    done
    return 1
}

# shellcheck disable=SC2046
hpc_stop_heartbeat() { kill -KILL "$1" $(cat /proc/"$1"/task/*/children); } 2>/dev/null

hpc_refuse() {
    hpc_unlock
    rm -f "$hpc_mine"
    hpc_stop_heartbeat "$hpc_heart"
    hpc_fail exit_code "did not start: $hpc_title is running in $hpc_here, and both use $1. Give each its own working_dir or paths, or order them"
}

hpc_write_claim() {
    local hpc_above=$PPID
    hpc_heart=$(
        {
            trap '' HUP USR1 USR2 ALRM XCPU
            while sleep "$hpc_beat" && kill -0 "$hpc_above" && [ -e "$hpc_mine" ]; do echo . >>"$hpc_mine"; done
        } </dev/null >/dev/null 2>&1 &
        echo $!
    )
    # The last job of a group removes its folder, perhaps just now.
    for _ in 1 2 3 4 5 6 7 8 9; do
        mkdir -p "${hpc_mine%/*}" && printf 'by\t%s\t%s\t%s\t%s\t%s\n' "$hpc_host" "$PPID" "$hpc_heart" "$hpc_job" \
            "job '$hpc_name' of the stage in ${hpc_job%/*/*}" >"$hpc_mine" && break
    done 2>/dev/null
    printf '%s\n' "$hpc_mine" >"$hpc_job/claim$hpc_member" && [ -e "$hpc_mine" ]
}

hpc_other_claims() {
    local hpc_folder hpc_stage
    hpc_others=()
    for hpc_folder in "$hpc_claims"/*/; do
        hpc_stage=${hpc_folder#"$hpc_claims"/}
        [ -d "${hpc_claims%/*/*}/${hpc_stage%%.*}" ] || rm -rf "$hpc_folder"
        [ "$hpc_folder" = "${hpc_mine%/*}/" ] && [[ $hpc_group != *.alone ]] || hpc_others+=("$hpc_folder"*)
    done
    for hpc_folder in "${!hpc_others[@]}"; do
        [[ ${hpc_others[hpc_folder]##*/} != "$hpc_me".* ]] || unset 'hpc_others[hpc_folder]'
    done
}

# Fails the job if a running one clashes with it. Afterwards it has the folder's lock, unless it needs none, and
# hpc_sharers names who else has an input.
declare -A hpc_sharers=()
hpc_claim() {
    local hpc_word hpc_other hpc_path hpc_head
    local -A hpc_alive=()
    [ -n "$hpc_mine" ] || return 0
    hpc_write_claim || return
    IFS= read -r hpc_head <"$hpc_mine"
    if [ ! -s "$hpc_job/placed" ]; then
        printf '%s' "$hpc_uses" >>"$hpc_mine"
        hpc_other_claims
        [ "${#hpc_others[@]}" != 0 ] || return 0
        printf '%s\n' "$hpc_head" >"$hpc_mine"
    fi
    hpc_lock "$hpc_claims/.lock" "$hpc_mine" hpc_is_alive && hpc_locked=1 || return
    { printf '%s' "$hpc_uses" && cat "$hpc_job/placed" 2>/dev/null; } >>"$hpc_mine"
    hpc_other_claims
    [ "${#hpc_others[@]}" != 0 ] || return 0
    while IFS=$hpc_tab read -r hpc_word hpc_other hpc_path; do
        if [ -z "${hpc_alive[$hpc_other]+known}" ]; then
            hpc_title=''
            [[ $hpc_word != stale* ]] && hpc_is_alive "$hpc_other" && hpc_alive[$hpc_other]=$hpc_title || hpc_alive[$hpc_other]=''
        fi
        hpc_title=${hpc_alive[$hpc_other]}
        if [[ $hpc_word = *shared ]]; then
            [ ! -e "$hpc_other" ] || printf 'shared\t%s\n' "$hpc_path" >>"$hpc_other"
            [ -z "$hpc_title" ] || { hpc_sharers[./$hpc_path]=$hpc_title && printf 'shared\t%s\n' "$hpc_path" >>"$hpc_mine"; }
        elif [ -n "$hpc_title" ]; then
            hpc_refuse "$hpc_path"
        else
            rm -f "$hpc_other"
        fi
    done < <(awk "$hpc_compare" "$hpc_mine" "${hpc_others[@]}")
}

hpc_unlock() { [ -z "$hpc_locked" ] || rm -f "$hpc_claims/.lock"; }

# Takes lines of a claim, and prints a line for each input that they name.
hpc_identify() {
    sed -n "s,^$1$hpc_tab,./,p" | tr '\n' '\0' | TZ=UTC0 xargs -0 -r stat -c '%i %s %y %n' 2>/dev/null
}

# Whether the inputs that it shares with others are as it found them. Otherwise hpc_changed is one that is not.
hpc_shared_are_intact() {
    hpc_changed=$(awk -F '\t' '
        FILENAME == ARGV[1] { if ($1 == "shared") shared["./" $2]; next }
        { path = $0; sub(/^[^ ]* [^ ]* [^ ]* [^ ]* [^ ]* /, "", path) }
        FILENAME == ARGV[2] { now[path] = $0; next }
        path in shared && now[path] != $0 { print substr(path, 3); exit }
    ' "$1" <(hpc_identify shared <"$1") "$hpc_job/as-placed" 2>/dev/null)
    [ -z "$hpc_changed" ]
}

# Whether the folder is as the job's last attempt left it. Whoever has used the same paths since has removed its claim.
hpc_is_undisturbed() {
    local hpc_file hpc_claim hpc_claimed=''
    for hpc_file in "$hpc_job"/claim*; do
        read -r hpc_claim <"$hpc_file" && hpc_claimed=1
        [ -e "$hpc_claim" ] || continue
        hpc_shared_are_intact "$hpc_claim" || return
        rm -f "$hpc_claim"
        return 0
    done
    [ -n "$hpc_claimed" ] || return 0
    [ "$HPC_SLICE" = 1 ] || [ -n "$hpc_member" ] ||
        hpc_fail changed_input "another job has used its paths in $hpc_here since its last slice. Give each its own working_dir"
    return 1
}

hpc_same() { if [ -d "$1" ]; then diff -rq "$1" "$2"; else cmp -s "$1" "$2"; fi >/dev/null 2>&1; }

# Moves the draft's entries in a folder to their places. What is there already, and the same, stays.
hpc_merge() {
    local hpc_from hpc_to hpc_new=() hpc_pairs=() hpc_sums=() hpc_theirs=() hpc_at hpc_later
    for hpc_from in "$hpc_draft/$1"/*; do
        hpc_to=$1/${hpc_from##*/}
        if [ ! -e "$hpc_to" ] && [ ! -L "$hpc_to" ]; then
            hpc_new+=("$hpc_from")
        elif [[ -d $hpc_from && ! -L $hpc_from && -d $hpc_to && (! -L $hpc_to || $(stat -Lc %A "$hpc_to") = d?w*) ]]; then
            hpc_merge "$hpc_to" || return
        elif [[ -f $hpc_from && ! -L $hpc_from && -f $hpc_to && ! -L $hpc_to && -r $hpc_to ]]; then
            hpc_pairs+=("$hpc_to")
        elif [ ! "$hpc_from" -ef "$hpc_to" ]; then
            if hpc_same "$hpc_from" "$hpc_to"; then hpc_refresh "$hpc_to"; else hpc_replace "$hpc_to"; fi || return
        fi
    done
    [ "${#hpc_new[@]}" = 0 ] || printf '%s\0' "${hpc_new[@]}" | xargs -0 mv -f -t "$1" || return
    [ "${#hpc_pairs[@]}" != 0 ] || return 0
    mapfile -t hpc_sums < <(cd "$hpc_draft" && hpc_compare_by "${hpc_pairs[@]}")
    mapfile -t hpc_theirs < <(hpc_compare_by "${hpc_pairs[@]}")
    [ "${#hpc_sums[@]} ${#hpc_theirs[@]}" = "$((2 * ${#hpc_pairs[@]})) $((2 * ${#hpc_pairs[@]}))" ] || return
    for hpc_at in "${!hpc_pairs[@]}"; do
        hpc_later=$((hpc_at + ${#hpc_pairs[@]}))
        if [ "${hpc_sums[hpc_at]}" != "${hpc_theirs[hpc_at]}" ]; then
            hpc_replace "${hpc_pairs[hpc_at]}"
        elif [ "${hpc_sums[hpc_later]}" != "${hpc_theirs[hpc_later]}" ]; then
            hpc_refresh "${hpc_pairs[hpc_at]}"
        fi || return
    done
}

hpc_compare_by() { printf '%s\0' "$@" | xargs -0 sha1sum && printf '%s\0' "$@" | xargs -0 stat -c '%a %y'; }

hpc_replace() {
    hpc_title=${hpc_sharers[$1]}
    [ -z "$hpc_title" ] || hpc_refuse "${1#./}"
    hpc_make_way "$1" && mv -T "$hpc_draft/$1" "$1"
}

# The content is the same, but not the mode or time; or one is a link. A file of the user's is never swapped for a link.
hpc_refresh() {
    [[ -z ${hpc_sharers[$1]} && ${hpc_placed[$1]} != shared ]] || return 0
    if [ -L "$1" ]; then rm "$1"; else [ ! -L "$hpc_draft/$1" ] || return 0; fi
    mv -fT "$hpc_draft/$1" "$1"
}

hpc_list_draft() {
    local hpc_path
    while IFS= read -r -d '' hpc_path; do
        : "${hpc_placed[$hpc_path]:=$1}"
    done < <(
        [ "${#hpc_in_place[@]}" = 0 ] || find "${hpc_in_place[@]}" ! -type d -print0
        cd "$hpc_draft" && find . ! -type d -print0
    )
}

hpc_stage_beside_others() {
    local hpc_path hpc_code=0 hpc_into=$hpc_draft hpc_any=${hpc_inputs[*]}${hpc_links[*]}
    if [ -n "$hpc_any" ]; then
        trap 'chmod -R u+w "$hpc_draft" 2>/dev/null; rm -rf "$hpc_draft"; [ -z "$hpc_member" ] || rm -f "$hpc_job/$HPC_ATTEMPT.lock"' EXIT
        mkdir "$hpc_draft" || return
        [ -z "$hpc_shared" ] || { hpc_place_inputs 1 && hpc_list_draft shared; } || return
        hpc_place_inputs 0 && hpc_list_draft own || return
        for hpc_path in "${!hpc_placed[@]}"; do
            [[ $hpc_path != *[$'\t\n']* ]] || continue
            printf 'in\t%s\n' "${hpc_path#./}"
            [ "${hpc_placed[$hpc_path]}" = own ] || printf 'shared\t%s\n' "${hpc_path#./}"
        done >"$hpc_job/placed"
    fi
    hpc_claim || return
    hpc_look_around
    if [ -n "$hpc_any" ]; then
        shopt -s dotglob
        hpc_merge . && hpc_identify in <"$hpc_job/placed" >"$hpc_job/as-placed"
        hpc_code=$?
        shopt -u dotglob
    fi
    hpc_unlock
    return "$hpc_code"
}

# After the job. If it did not complete, its claim stays as the proof that nobody has used its paths since.
hpc_release() {
    local hpc_where hpc_pid hpc_heart
    IFS=$hpc_tab read -r _ hpc_where hpc_pid hpc_heart _ <"$hpc_mine" || return 0
    [ "$hpc_where $hpc_pid" != "$hpc_host $$" ] || hpc_stop_heartbeat "$hpc_heart"
    if [ "$1" = 0 ]; then rm -f "$hpc_mine" && rmdir "${hpc_mine%/*}" "$hpc_claims"; else echo ended >>"$hpc_mine"; fi
    return 0
} 2>/dev/null
