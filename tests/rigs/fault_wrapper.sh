# shellcheck shell=sh disable=SC2154
# The body of every wrapper that faults.py makes. The wrapper sets w_name, w_real, w_rig and w_owner;
# a fault's settings file sets the f_ variables.

printf '%s\0' "$w_name" "$@" >"$w_rig/calls/$w_name@$(date +%s.%N)@$$"

# Succeeds if the fault applies to this call. Of several calls at once, only one can remove a ticket.
claim() {
    [ -e "$w_fault/armed" ] || return 1
    # shellcheck disable=SC1091
    . "$w_fault/settings"
    case "$*" in *"$f_matching"*) ;; *) return 1 ;; esac
    for w_ticket in "$w_fault"/ticket.*; do
        if rm "$w_ticket" 2>/dev/null; then
            [ "${w_ticket##*.}" = fire ]
            return
        fi
    done
    [ "$f_always" = 1 ]
}

complain() {
    printf '%s\n' "$f_stderr" >&2
    exit "$f_code"
}

# Kills the nearest sshd above us, but only one that the test process started.
drop_session() {
    w_pid=$$ w_session=
    while [ "$w_pid" -gt 1 ] && [ "$w_pid" != "$w_owner" ]; do
        read -r w_stat <"/proc/$w_pid/stat" || break
        case $w_stat in "$w_pid (sshd"*) w_session=${w_session:-$w_pid} ;; esac
        w_stat=${w_stat##*) ? }
        w_pid=${w_stat%% *}
    done
    if [ "$w_pid" = "$w_owner" ] && [ -n "$w_session" ]; then
        kill -KILL "$w_session"
    else
        echo "$w_name: not run over a test's sshd, so there is no session to drop" >&2
    fi
}

# Like sbatch, reads standard input only when the arguments name no script: it may be the caller's own.
keep_input() {
    for w_argument; do
        case $w_argument in --wrap*) return ;; esac
        [ ! -f "$w_argument" ] || return
    done
    cat
}

w_found=
for w_fault in "$w_rig/faults/$w_name"@*; do
    if claim "$@"; then
        w_found=1
        break
    fi
done
[ -n "$w_found" ] || exec "$w_real" "$@"
echo >>"$w_fault/fired"

case $f_kind in
fail)
    complain
    ;;
lose_reply)
    "$w_real" "$@" >/dev/null 2>&1
    echo >>"$w_fault/ran"
    complain
    ;;
late_twin)
    keep_input "$@" >"$w_fault/input.$$"
    (
        trap '' HUP
        if [ -n "$f_seconds" ]; then sleep "$f_seconds"; fi
        while [ -z "$f_seconds" ] && [ -e "$w_fault/armed" ]; do sleep 0.1; done
        "$w_real" "$@"
        echo >>"$w_fault/ran"
    ) <"$w_fault/input.$$" >>"$w_fault/output" 2>&1 &
    complain
    ;;
drop_session)
    "$w_real" "$@" >"$w_fault/output.$$" 2>&1
    w_status=$?
    echo >>"$w_fault/ran"
    drop_session
    cat "$w_fault/output.$$"
    exit "$w_status"
    ;;
garbage)
    if [ "$f_run" = 1 ]; then
        "$w_real" "$@" >/dev/null 2>&1
        echo >>"$w_fault/ran"
    fi
    printf '%s' "$f_text"
    exit 0
    ;;
noise)
    printf '%s\n' "$f_before"
    printf '%s\n' "$f_before" >&2
    "$w_real" "$@"
    w_status=$?
    printf '%s\n' "$f_trailing"
    ;;
delay)
    sleep "$f_seconds"
    "$w_real" "$@"
    w_status=$?
    ;;
hang)
    if [ "$f_run_first" = 1 ]; then
        "$w_real" "$@" >"$w_fault/output.$$"
        w_status=$?
        echo >>"$w_fault/ran"
    fi
    while [ -e "$w_fault/armed" ]; do sleep 0.1; done
    if [ "$f_run_first" = 1 ]; then
        cat "$w_fault/output.$$"
        exit "$w_status"
    fi
    "$w_real" "$@"
    w_status=$?
    ;;
rewrite)
    "$w_real" "$@" >"$w_fault/output.$$"
    w_status=$?
    sed -E -e "$f_expression" "$w_fault/output.$$"
    ;;
esac
echo >>"$w_fault/ran"
exit "$w_status"
