# shellcheck shell=bash disable=SC2154
# Warns a job of its time limit, and stops it at timeout_sec or stall_timeout. The wrapper sources this for those.

hpc_descendants() {
    local hpc_pid
    for hpc_pid in $(cat /proc/"$1"/task/*/children 2>/dev/null || pgrep -P "$1"); do
        echo "$hpc_pid"
        hpc_descendants "$hpc_pid"
    done
}

# Prints the outermost processes of a tree that are ready for USR1 (bit 0x200). They catch it, or they block it and
# wait for it, as srun does. One that catches even VTALRM catches everything: a shell with an EXIT trap, which the
# warning would end, or Apptainer, which would pass it to such a shell. Those give way to the processes inside them.
hpc_listeners() {
    local hpc_pid hpc_key hpc_mask hpc_caught=0 hpc_blocked=0 hpc_inner=''
    while read -r hpc_key hpc_mask; do
        case $hpc_key in
        SigBlk:) hpc_blocked=$((16#${hpc_mask: -8} & 0x200)) ;;
        SigCgt:) hpc_caught=$((16#${hpc_mask: -8})) ;;
        esac
    done <"/proc/$1/status"
    ! grep -q sigtimedwait "/proc/$1/wchan" || hpc_blocked=1
    if ((hpc_caught & 0x200 ? hpc_caught & 0x2000000 : !hpc_blocked)) && ! hpc_traps_usr1 "$1" "$hpc_caught"; then
        hpc_inner=$(for hpc_pid in $(cat /proc/"$1"/task/*/children || pgrep -P "$1"); do hpc_listeners "$hpc_pid"; done)
    fi
    if [ -n "$hpc_inner" ]; then echo "$hpc_inner"; elif ((hpc_caught & 0x200 || hpc_blocked)); then echo "$1"; fi
}

# Only its text tells whether a bash that catches everything has a trap for USR1. It reads a script on descriptor 255.
hpc_traps_usr1() {
    (($2 & 0x200)) && [ "$(basename "$(readlink "/proc/$1/exe")")" = bash ] || return 1
    { [ "$1" != "$hpc_payload" ] || echo "$hpc_spec"; } |
        grep -qasi -D skip 'trap.*USR1' - "/proc/$1/"{cmdline,fd/255}
}

# The warning is for whoever is ready for it, and would kill the shells and pipes around them.
hpc_warn_in_time() {
    local hpc_tree
    trap '' HUP USR1 USR2 ALRM XCPU
    sleep "$hpc_warning" || return
    hpc_tree=$(hpc_listeners "$hpc_payload")
    stat -L -c %s "/proc/$$/fd/"{8,9} >"$hpc_prefix.warned"
    # shellcheck disable=SC2086
    kill -USR1 ${hpc_tree:-$hpc_payload $(hpc_descendants "$hpc_payload")}
}

# A script can go on after the warning has killed its program, and exit with any code. The shell or the launcher has
# then named the signal in the logs, beyond the sizes that they had at the warning.
hpc_died_of_warning() {
    # As dash, bash, srun, Open MPI and MPICH put it.
    local hpc_fd hpc_size hpc_words='(^|: +[0-9]+ |tasks? [0-9,-]+: |exited on signal 10 \(|EXIT STRING: )'
    hpc_words+='User defined signal 1|Cancelled pending job step with signal 10'
    [ "$hpc_code" != 138 ] || return 0
    for hpc_fd in 8 9; do
        read -r hpc_size || break
        [ -f "/proc/$$/fd/$hpc_fd" ] || continue
        ! tail -c "+$((hpc_size + 1))" "/proc/$$/fd/$hpc_fd" | grep -qaE "$hpc_words" || return 0
    done <"$hpc_prefix.warned"
    return 1
} 2>/dev/null

# Prints what changes when the job writes. Its folders are searched only while its logs stay as they were.
hpc_signs_of_life() {
    local hpc_logs
    hpc_logs=$(stat -L -c %s "/proc/$$/fd/"{8,9} "$hpc_reports")
    echo "$hpc_logs"
    [[ $1 = "$hpc_logs"* ]] || return 0
    local hpc_folders=("$hpc_job")
    [[ $PWD = "$hpc_job"/* ]] || hpc_folders+=(.)
    [ ! -s "$hpc_prefix.scratch" ] || hpc_folders+=("$(<"$hpc_prefix.scratch")")
    find "${hpc_folders[@]}" -printf '%s %T@\n' | cksum
}

# Returns when the job has been silent for $hpc_stall seconds, or has run out of time. Sets hpc_why to tell which.
hpc_await_a_stall() {
    local hpc_step=$(((hpc_stall + 4) / 5)) hpc_last hpc_now hpc_silent=0 hpc_left=${hpc_timeout%.*}
    hpc_last=$(hpc_signs_of_life '')
    while ((hpc_silent < hpc_stall)); do
        if [ "$hpc_timeout" != 0 ] && (((hpc_left -= hpc_step) < 0)); then
            sleep $((hpc_left + hpc_step + 1))
            return
        fi
        sleep "$hpc_step" || return
        hpc_now=$(hpc_signs_of_life "$hpc_last")
        if [ "$hpc_now" = "$hpc_last" ]; then hpc_silent=$((hpc_silent + hpc_step)); else hpc_silent=0 hpc_last=$hpc_now; fi
    done
    hpc_why=stalled
}

# The payload stays in our process group, where the scheduler can find it, so it is stopped as a tree.
hpc_watch_the_time() {
    local hpc_tree hpc_why=''
    trap '' HUP USR1 USR2 ALRM XCPU
    if [ -n "$hpc_stall" ]; then hpc_await_a_stall; else sleep "$hpc_timeout"; fi || return
    printf %s "$hpc_why" >"$hpc_prefix.timeout"
    hpc_tree="$hpc_payload $(hpc_descendants "$hpc_payload")"
    # shellcheck disable=SC2086
    kill -TERM $hpc_tree
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        # shellcheck disable=SC2086
        kill -0 $hpc_tree || return
        sleep 1
    done
    # shellcheck disable=SC2046,SC2086
    kill -KILL $hpc_tree $(hpc_descendants "$hpc_payload")
}
