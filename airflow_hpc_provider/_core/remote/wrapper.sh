#!/bin/bash
# Runs one job of a submission on its node, unless a twin owns the token, and records how it ended.
#
#   wrapper.sh TOKEN NATIVE_ID ELEMENT [RESTARTS [PART PARTS]]
#
# PART and PARTS place this run within a script's own array. Every name starts with hpc_, so that no
# variable of the user's environment is overwritten.

hpc_revision=${0%/*}
[[ $0 = /* ]] || hpc_revision=$(cd "${0%/*}" && pwd) || exit 1
hpc_root=${hpc_revision%/*/*}
hpc_token=$hpc_root/tokens/$1
hpc_id=$2 hpc_element=$3 hpc_restarts=${4:-0} hpc_part=$5 hpc_parts=${6:-1}

# A job that gets the login's variables may get its HOSTNAME. Only Slurm and Grid Engine are known to set their own.
[ -n "$SLURM_JOB_ID$SGE_O_HOST" ] || read -r HOSTNAME 2>/dev/null </proc/sys/kernel/hostname

# Reading the owner link costs a process, so for an array the submitter also leaves a file named for the owner.
if [ ! -e "$hpc_token/owner-$hpc_id" ]; then
    [ -L "$hpc_token/owner" ] || ln -sn "$hpc_id" "$hpc_token/owner" 2>/dev/null
    hpc_owner=$(readlink "$hpc_token/owner") || {
        echo "airflow-hpc: cannot claim $hpc_token; is the disk full, or the folder deleted?" >&2
        exit 1
    }
    [ "$hpc_owner" = "$hpc_id" ] || exit 0
fi
if [ -e "$hpc_token/cancelled" ] && grep -qx -e all -e "$hpc_element" "$hpc_token/cancelled"; then
    echo "airflow-hpc: this job was cancelled before it started" >&2
    exit 143
fi

{
    read -r hpc_attempt hpc_timeout hpc_patience hpc_as_script hpc_per_file
    read -r -a hpc_slots
    read -r hpc_slice hpc_warning hpc_grace hpc_stall
    read -r -a hpc_parents
    read -r hpc_stop hpc_margin hpc_may_repeat || :
} <"$hpc_token/plan" || exit 1
hpc_slot=${hpc_slots[hpc_element - 1]}
mapfile -t -n 1 -s $((hpc_slot % hpc_per_file)) hpc_lines <"$hpc_revision/specs/$((hpc_slot / hpc_per_file))"
hpc_spec=${hpc_lines[0]}
[ -n "$hpc_spec" ] || exit 1
# shellcheck disable=SC2034
hpc_dir='' hpc_outputs=() hpc_taken=() hpc_inputs=() hpc_links=() hpc_group='' hpc_scratch=''
eval "$hpc_spec"

# A job in scratch is stopped before its walltime, unless timeout_sec comes first.
if ((hpc_stop)) && { [ "$hpc_timeout" = 0 ] || ((${hpc_timeout%.*} >= hpc_stop)); }; then hpc_timeout=$hpc_stop; else hpc_margin=0; fi

hpc_job=$hpc_root/jobs/$hpc_slot
hpc_prefix=$hpc_job/$hpc_attempt${hpc_part:+-$hpc_part}
hpc_record=$hpc_token/ends/$hpc_element${hpc_part:+-$hpc_part}
mkdir -p "$hpc_job/work" "$hpc_root/reports" || exit 1
hpc_reports=$hpc_root/reports/$hpc_slot.$((hpc_attempt - hpc_slice + 1))
# Set where several runs share the job's folder: the parts of a script's array, or a job's nodes.
hpc_member=$hpc_part
[ "${hpc_slots[0]}" != "${hpc_slots[1]}" ] || hpc_member=${hpc_part:-0}

# A requeued job runs again under the same id, and nothing of its earlier run may speak for this one.
[ ! -e "$hpc_record" ] || rm -f "$hpc_record"
hpc_run=$hpc_restarts
while [ -e "$hpc_prefix.objectives.$hpc_run.json" ]; do hpc_run=$((hpc_run + 1)); done
hpc_objectives=$hpc_prefix.objectives.$hpc_run.json

# A script writes where its directives say, so links lead there from where its logs are looked for. Where the
# scheduler spools them until the job ends, the launcher says where they will go.
export -n hpc_stdout hpc_stderr hpc_machine
hpc_link_logs() {
    ln -sn "$@" "${hpc_stdout:-$(readlink "/proc/$$/fd/1")}" "$hpc_job/$hpc_attempt.out"
    ln -sn "$@" "${hpc_stderr:-$(readlink "/proc/$$/fd/2")}" "$hpc_job/$hpc_attempt.err"
    ln -sfn "$hpc_job/$hpc_attempt.err" "$hpc_token/$hpc_element.log"
}

# Whether an attempt's records show success. A script's own array has one for each part, and lacks an output only
# if they all say so. Returns 2 while some are not there.
hpc_succeeded() {
    local hpc_file hpc_line hpc_seen=0 hpc_whole=''
    if [ -e "$1" ]; then set -- "$1"; else set -- "$1"-*; fi
    for hpc_file; do
        read -r hpc_line 2>/dev/null <"$hpc_file" || return 2
        [[ $hpc_line = '1 code=0 term=0 timeout=0 '* && $hpc_line != *' changed' ]] || return 1
        [[ $hpc_line = *' missing=1 '* ]] || hpc_whole=1
        hpc_seen=$((hpc_seen + 1))
    done
    [[ $hpc_line = *" parts=$hpc_seen "* ]] || return 2
    [ -n "$hpc_whole" ]
}

# The scheduler's view of a parent misses its outputs, and a record written on another node can be slow to show.
hpc_may_start() {
    local hpc_parent
    for hpc_parent in "${hpc_parents[@]}"; do
        until hpc_succeeded "$hpc_root/tokens/${hpc_parent/=/$hpc_element}"; do
            (($? == 2 && hpc_grace-- > 0)) || return 1
            sleep 1
        done
    done
}

# A scheduler that ends a job signals all its processes, but one that warns it (--signal=B:USR1) signals us
# alone. The payload must get the signal once either way, and a bystander process tells the two apart.
hpc_post_bystander() {
    coproc {
        trap exit TERM HUP INT QUIT USR1 USR2 ALRM XCPU
        read -r _
    } 2>/dev/null 8>&- 9>&-
    hpc_bystander=$!
}

# shellcheck disable=SC2317
hpc_on_signal() {
    hpc_woken=1
    [ "$1" != TERM ] || hpc_term=1
    # With no payload left, signals that come faster than this pause would keep us here for ever.
    [ -z "$hpc_over" ] && kill -0 "$hpc_payload" || return 0
    sleep 0.3
    if kill -0 "$hpc_bystander"; then kill "-$1" "$hpc_payload"; else hpc_post_bystander; fi
} 2>/dev/null

# Relative when it is inside the stage folder, by whichever links it was reached: cleanup goes by that.
hpc_working_folder() {
    local hpc_here hpc_top
    hpc_here=$PWD hpc_top=$hpc_root
    [[ $hpc_here = "$hpc_top"/* ]] || hpc_here=$(pwd -P) hpc_top=$(cd "$hpc_root" && pwd -P)
    [[ $hpc_here = "$hpc_top"/* ]] && hpc_here=${hpc_here#"$hpc_top"/} || hpc_here=$PWD
    printf '%s\0' "$hpc_here"
}

hpc_see_to_files() {
    local hpc_ends
    # An output written on another node can take a moment to show here.
    until hpc_has_outputs; do
        hpc_missing=1
        ((hpc_code == 0 && hpc_term == 0 && hpc_parts == 1 && hpc_patience-- > 0)) || break
        hpc_missing=0
        sleep 1
    done
    hpc_inputs_are_intact || hpc_early=' changed'
    if [ -n "$hpc_scratch" ]; then
        [[ $hpc_code$hpc_missing$hpc_early != 00 || -e $hpc_prefix.timeout ]] ||
            { [ -e "$hpc_prefix.warned" ] && hpc_died_of_warning; } || hpc_may_repeat=0
        # A scheduler that stops a job may queue it again.
        hpc_come_back $((hpc_may_repeat || hpc_term)) "$([ ! -e "$hpc_prefix.timeout" ] || echo "$hpc_margin")"
    fi
    hpc_ends=("$hpc_token/ends/$hpc_element"-*)
    ((${#hpc_ends[@]} + 1 < hpc_parts)) || hpc_set_aside
}

hpc_write_record() {
    local hpc_size=-1 hpc_late=0 hpc_written hpc_unfinished=$hpc_token/ends/.$hpc_element.$hpc_part.$$
    [ ! -f "$hpc_objectives" ] || hpc_size=$(($(wc -c <"$hpc_objectives")))
    # A launcher may set hpc_machine to the scheduler's own name for the node.
    local hpc_nodes=${hpc_machine:-${SLURM_JOB_NODELIST:-$HOSTNAME}}
    # A long list of nodes would not fit in the part of a record that a poll reads.
    ((${#hpc_nodes} <= 80)) || hpc_nodes=${SLURMD_NODENAME:-${HOSTNAME:0:80}}
    if [ -s "$hpc_prefix.timeout" ]; then
        hpc_late=3
    elif [ -e "$hpc_prefix.timeout" ]; then
        hpc_late=1
    elif [ -n "$hpc_warner" ] && [ -e "$hpc_prefix.warned" ] && hpc_died_of_warning; then
        hpc_late=2
    fi
    {
        echo "1 code=$hpc_code term=$hpc_term timeout=$hpc_late missing=$hpc_missing restarts=$hpc_restarts" \
            "parts=$hpc_parts run=$hpc_run objectives=$hpc_size start=$hpc_start end=$hpc_end on=${hpc_nodes// /}$hpc_early" &&
            times &&
            hpc_working_folder &&
            { [ -z "$hpc_has_files" ] || hpc_list_outputs; } && printf 'end\0'
    } >"$hpc_unfinished"
    hpc_written=$?
    # After the listing, which the next job could change; and before the record, which lets that one start.
    [ -z "$hpc_has_files" ] || [ -z "$hpc_dir" ] || hpc_release $((hpc_code || hpc_term))
    [ "$hpc_written" = 0 ] && mv -f "$hpc_unfinished" "$hpc_record"
}

hpc_early=''
if ! hpc_may_start; then
    hpc_code=1 hpc_early=' early'
elif [ "$hpc_as_script" = 1 ]; then
    # The scheduler has already chosen the folder and the output files, as it would without us.
    exec 8>&1 9>&2
    # A part that starts late must not take the links from one that has failed.
    if [ -n "$hpc_part" ]; then hpc_link_logs 2>/dev/null; else hpc_link_logs -f; fi
else
    [ ! -e "$hpc_prefix.err" ] || echo "airflow-hpc: the scheduler has started this job again" >>"$hpc_prefix.err"
    exec 8>>"$hpc_prefix.out" 9>>"$hpc_prefix.err" || exit 1
    hpc_work=${hpc_dir:-$hpc_job/work}
    { cd ~ 2>/dev/null; [ -d "$hpc_work" ] || mkdir -p -- "$hpc_work"; CDPATH='' cd -- "$hpc_work"; } 2>&9 || hpc_code=1
    # Many jobs begin with a cd to where they were submitted from, and would all meet in the stage folder.
    for hpc_key in SLURM_SUBMIT_DIR PBS_O_WORKDIR LS_SUBCWD SGE_O_WORKDIR JH_SUB_CWD; do
        [ -z "${!hpc_key}" ] || export "$hpc_key=$PWD"
    done
fi

hpc_term=0 hpc_warner='' hpc_missing=0 hpc_has_files='' hpc_over=''
hpc_start=${EPOCHREALTIME:-$(date +%s)}
if [ -z "$hpc_code" ]; then
    [[ ! -e $hpc_prefix.timeout && ! -e $hpc_prefix.problem ]] || rm -f "$hpc_prefix".{timeout,problem}
    # shellcheck disable=SC1091
    [ "$hpc_timeout$hpc_warning$hpc_stall" = 00 ] || . "$hpc_revision/time_limits.sh"
    hpc_post_bystander
    for hpc_signal in TERM HUP INT QUIT USR1 USR2 ALRM XCPU; do
        # shellcheck disable=SC2064
        trap "hpc_on_signal $hpc_signal" "$hpc_signal"
    done
    trap 'hpc_woken=1; kill -URG "$hpc_payload" 2>/dev/null' URG
    (
        trap - INT QUIT
        export HPC_ATTEMPT=$hpc_attempt HPC_SLICE=$hpc_slice
        export HPC_OBJECTIVES=$hpc_objectives HPC_PARAMS=$hpc_prefix.params.json HPC_REPORTS=$hpc_reports
        # The definition travels on a pipe, because its variables may be secrets.
        # shellcheck disable=SC2016
        exec "$BASH" -c '. "$1/payload.sh"' "$hpc_prefix.payload" "$hpc_revision" "$hpc_job" \
            >&8 2>&9 8>&- 9< <(printf 'hpc_token=%s hpc_member=%s %s\n' "${hpc_token##*/}" "$hpc_member" "$hpc_spec")
    ) <&0 &
    hpc_payload=$!
    if [ "$hpc_timeout$hpc_stall" != 0 ]; then
        hpc_watch_the_time </dev/null >/dev/null 2>&1 8>&- 9>&- &
        hpc_watchdog=$!
    fi
    if [ "$hpc_warning" != 0 ]; then
        rm -f "$hpc_prefix.warned"
        hpc_warn_in_time </dev/null >/dev/null 2>&1 8>&- 9>&- &
        hpc_warner=$!
    fi

    # A trapped signal interrupts wait, and the next wait gives the payload's own status.
    hpc_woken=1
    while [ -n "$hpc_woken" ]; do
        hpc_woken=''
        wait "$hpc_payload" 2>/dev/null
        hpc_code=$?
    done
    hpc_over=1
    {
        if [ -e "$hpc_prefix.timeout" ]; then
            wait "$hpc_watchdog"
        elif [ -n "$hpc_watchdog" ]; then
            # shellcheck disable=SC2046
            kill -KILL "$hpc_watchdog" $(hpc_descendants "$hpc_watchdog")
            wait "$hpc_watchdog"
        fi
        # shellcheck disable=SC2046
        [ -z "$hpc_warner" ] || kill -KILL "$hpc_warner" $(hpc_descendants "$hpc_warner")
        kill -KILL "$hpc_bystander"
        wait "$hpc_bystander" $hpc_warner
    } 2>/dev/null
fi
hpc_end=${EPOCHREALTIME:-$(date +%s)}

if [ "$hpc_as_script" = 1 ] && [ -n "$hpc_part" ] && [ "$hpc_code" != 0 ]; then hpc_link_logs -f; fi
if [[ -n $hpc_over && (-n $hpc_scratch${hpc_outputs[*]}${hpc_taken[*]}${hpc_dir:+${hpc_inputs[*]}${hpc_links[*]}} ||
    -e $hpc_job/links || -e $hpc_prefix.problem) ]]; then
    hpc_has_files=1
    # shellcheck disable=SC1091
    . "$hpc_revision/outputs.sh"
    hpc_see_to_files
fi
hpc_write_record || {
    echo "airflow-hpc: cannot write the exit record in $hpc_token; is the disk full, or the folder deleted?" >&2
    exit 1
}
exit "$hpc_code"
