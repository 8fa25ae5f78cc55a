#!/bin/bash
# Runs a command once for each of a job's tasks. payload.sh becomes the first of these, which starts the others:
#
#   ranks.sh job FOLDER CODES LAUNCHER NODES PER_NODE NODE COMMAND...
#   ranks.sh node FOLDER CODES FIRST COUNT               on another node, by a launcher that knows nothing of ranks
#   ranks.sh rank FOLDER CODES COMMAND...                by srun
#
# CODES are the exit codes of a rank that has saved its state, and waits for the others to do so. NODE is this one's
# number, if the platform runs the job on each. FOLDER has <rank>.err, <rank>.ended with the exit code, and failed, a
# link to the rank that failed first: its neighbours will soon complain too.

hpc_mode=$1 hpc_folder=$2 hpc_codes=$3
shift 3
hpc_signals=(TERM HUP INT QUIT USR1 USR2 ALRM XCPU)
# Signals are for the programs, whose ends end these shells.
trap '' "${hpc_signals[@]}"
# shellcheck disable=SC1091
. "${0%/*}/time_limits.sh"

hpc_become() { trap - "${hpc_signals[@]}" && exec "$@"; }

# hpc_rank RANK LOCAL_RANK COMMAND...
hpc_rank() {
    local hpc_code hpc_copier hpc_turns=0 hpc_ended
    export RANK=$1 LOCAL_RANK=$2 HPC_FIRST_FAILURE=$hpc_folder/failed
    shift 2
    [ "$RANK" = 0 ] || export HPC_OBJECTIVES=/dev/null
    exec 6> >(exec tee "$hpc_folder/$RANK.err" >&2)
    hpc_copier=$!
    (hpc_become "$@" 2>&6 6>&-)
    hpc_code=$?
    exec 6>&-
    [[ ,0,$hpc_codes, = *,$hpc_code,* ]] || ln -sn "$RANK" "$HPC_FIRST_FAILURE" 2>/dev/null
    # A process that it has left behind may hold the pipe open.
    while ((hpc_turns++ < 100)) && [ -e "/proc/$hpc_copier/fd/0" ]; do sleep 0.01; done
    echo "$hpc_code" >"$hpc_folder/$RANK.ended"
    # Its exit stops the others, which get a moment to end by themselves.
    for ((hpc_turns = 0; hpc_code && hpc_turns < 6; )); do
        hpc_ended=("$hpc_folder"/*.ended)
        ((${#hpc_ended[@]} < hpc_peers)) || break
        [ ! -L "$HPC_FIRST_FAILURE" ] || hpc_turns=$((hpc_turns + 1))
        sleep 0.5
    done
    return "$hpc_code"
}

# Reads exit codes until one is not 0, and then stops all that still runs.
hpc_await() {
    local hpc_code hpc_tree
    while read -r hpc_code; do
        [ "$hpc_code" != 0 ] || continue
        hpc_tree=$(hpc_descendants $$)
        # shellcheck disable=SC2046,SC2086
        {
            kill -TERM $hpc_tree
            while read -r -t 3 _; do :; done
            kill -KILL $(hpc_descendants $$)
        } 2>/dev/null
        return "$hpc_code"
    done
}

# hpc_fork FIRST COUNT COMMAND... prints the ranks' exit codes. Their own output goes to descriptor 5.
hpc_fork() {
    local hpc_at hpc_first=$1
    export LOCAL_WORLD_SIZE=$2
    shift 2
    for ((hpc_at = 0; hpc_at < LOCAL_WORLD_SIZE; hpc_at++)); do
        { (hpc_rank $((hpc_first + hpc_at)) "$hpc_at" "$@" >&5 5>&-); echo $?; } &
    done
}

# Prints the job's hosts, this one first, each as often as it has slots.
hpc_slots() {
    case $hpc_launcher in
    pbsdsh) cat "${PBS_NODEFILE:-/dev/null}" ;;
    blaunch) awk '{ for (at = 1; at < NF; at += 2) for (n = 0; n < $(at + 1); n++) print $at }' <<<"$LSB_MCPU_HOSTS" ;;
    qrsh) awk '{ for (n = 0; n < $2; n++) print $1 }' "${PE_HOSTFILE:-/dev/null}" ;;
    esac
}

# hpc_send SLOT FIRST COUNT COMMAND... pbsdsh passes on neither the variables nor the exit code.
hpc_send() {
    local hpc_words hpc_key hpc_at hpc_turns=0 hpc_slot=$1 hpc_first=$2 hpc_count=$3
    shift 3
    {
        printf 'cd %q || exit\nset --' "$PWD" && printf ' %q' "$@" && echo
        for hpc_key in $(compgen -e); do
            [[ $hpc_key =~ ^(HOST(NAME)?|TMPDIR|SHELLOPTS|BASHOPTS|(PBS|LSB|LSF|LS|SGE)_.*|.*_VISIBLE_DEVICES)$ ]] ||
                printf 'export %s=%q\n' "$hpc_key" "${!hpc_key}"
        done
    } >"$hpc_folder/$hpc_first.env" || return
    hpc_words=("$BASH" "$0" node "$hpc_folder" "$hpc_codes" "$hpc_first" "$hpc_count")
    case $hpc_launcher in
    pbsdsh) (hpc_become pbsdsh -n "$hpc_slot" -- "${hpc_words[@]}") ;;
    # These two hand a line to a shell.
    blaunch) (hpc_become blaunch "${hpc_hosts[hpc_slot]}" "$(printf '%q ' "${hpc_words[@]}")") ;;
    qrsh) (hpc_become qrsh -inherit -nostdin "${hpc_hosts[hpc_slot]}" "$(printf '%q ' "${hpc_words[@]}")") ;;
    esac || return
    for ((hpc_at = hpc_first; hpc_at < hpc_first + hpc_count; hpc_at++)); do
        until [ -s "$hpc_folder/$hpc_at.ended" ]; do
            [ ! -L "$hpc_folder/failed" ] && ((hpc_turns++ < 60)) || return
            sleep 1
        done
        [ "$(<"$hpc_folder/$hpc_at.ended")" = 0 ] || return
    done
}

# The ranks are spread evenly over the slots.
hpc_spread() {
    local hpc_first=0 hpc_next hpc_slot hpc_all=${#hpc_hosts[@]}
    while ((hpc_first < WORLD_SIZE)); do
        hpc_slot=$((hpc_first * hpc_all / WORLD_SIZE))
        for ((hpc_next = hpc_first + 1; hpc_next < WORLD_SIZE; hpc_next++)); do
            [ "${hpc_hosts[hpc_next * hpc_all / WORLD_SIZE]}" = "${hpc_hosts[hpc_slot]}" ] || break
        done
        if ((hpc_first == 0)); then
            hpc_fork 0 "$hpc_next" "$@"
        else
            { hpc_send "$hpc_slot" "$hpc_first" $((hpc_next - hpc_first)) "$@" >&5 5>&-; echo $?; } &
        fi
        hpc_first=$hpc_next
    done
    wait
}

# The port goes by our process, so that jobs which start together on a node differ, and is below the ephemeral ones.
hpc_choose_master() {
    local hpc_port=$((20000 + $$ % 10000)) hpc_address=127.0.0.1 hpc_note=${hpc_folder%/*}/$HPC_ATTEMPT.master
    while grep -qsi "^ *[0-9]*: [0-9a-f]*:$(printf %04x "$hpc_port") " /proc/net/tcp{,6}; do hpc_port=$((hpc_port + 1)); done
    # Slurm's HOSTNAME is its own name for the node, which need not resolve.
    ((hpc_nodes == 1)) || hpc_address=${MLP_WORKER_0_HOST:-$(uname -n)}
    if [ "$hpc_node" = 0 ]; then
        echo "$hpc_address $hpc_port" >"$hpc_note"
    elif [ -n "$hpc_node" ]; then
        for _ in {1..600}; do [ ! -s "$hpc_note" ] || break; sleep 1; done
        read -r hpc_address hpc_port <"$hpc_note"
    fi
    export MASTER_ADDR=${MASTER_ADDR:-$hpc_address} MASTER_PORT=${MASTER_PORT:-$hpc_port}
}

hpc_launch() {
    hpc_hosts=()
    if [ "$hpc_launcher" = srun ]; then
        hpc_nodes=${SLURM_JOB_NUM_NODES:-$hpc_nodes}
        export WORLD_SIZE=${SLURM_NTASKS:-$((hpc_nodes * ${SLURM_NTASKS_PER_NODE:-$hpc_per_node}))}
        hpc_choose_master
        (hpc_become srun --ntasks="$WORLD_SIZE" --export=ALL --wait=0 --kill-on-bad-exit=1 \
            "$BASH" "$0" rank "$hpc_folder" "$hpc_codes" "$@")
        return
    fi
    export WORLD_SIZE=$((hpc_nodes * hpc_per_node))
    if [ -n "$hpc_node" ]; then
        hpc_choose_master
        hpc_peers=$hpc_per_node
        hpc_await < <(hpc_fork $((hpc_node * hpc_per_node)) "$hpc_per_node" "$@"; wait)
        return
    fi
    mapfile -t hpc_hosts < <(hpc_slots)
    if ((${#hpc_hosts[@]} == 0 && hpc_nodes > 1)); then
        echo "airflow-hpc: the scheduler has not told this job its $hpc_nodes nodes" >&2
        return 1
    fi
    ((${#hpc_hosts[@]})) || hpc_hosts=("$HOSTNAME")
    [ "${hpc_hosts[0]}" = "${hpc_hosts[${#hpc_hosts[@]} - 1]}" ] || hpc_nodes=2
    hpc_choose_master
    hpc_peers=$WORLD_SIZE
    hpc_await < <(hpc_spread "$@")
}

hpc_run_job() {
    local hpc_code hpc_culprit hpc_file hpc_own
    hpc_launcher=$1 hpc_nodes=$2 hpc_per_node=$3 hpc_node=$4
    [ "$hpc_launcher" = each ] || hpc_node=''
    shift 4
    rm -rf "$hpc_folder" && mkdir -m 700 "$hpc_folder" || return
    hpc_launch "$@"
    hpc_code=$?
    # A launcher's own code may be that of a rank which it has killed.
    if ((hpc_code)) && hpc_culprit=$(readlink "$hpc_folder/failed"); then
        read -r hpc_code 2>/dev/null <"$hpc_folder/$hpc_culprit.ended"
        ((WORLD_SIZE == 1)) || {
            printf '\nairflow-hpc: the end of the standard error of rank %s:\n' "$hpc_culprit"
            tail -c 4000 "$hpc_folder/$hpc_culprit.err"
            echo "airflow-hpc: rank $hpc_culprit of $WORLD_SIZE was the first to fail, with exit code $hpc_code"
        } >&2
        hpc_code=$((hpc_code ? hpc_code : 1))
    elif ((hpc_code)); then
        for hpc_file in "$hpc_folder"/*.ended; do
            read -r hpc_own 2>/dev/null <"$hpc_file" && ((hpc_own)) && hpc_code=$hpc_own && break
        done
    fi
    rm -rf "$hpc_folder"
    return "$hpc_code"
}

exec 5>&1
case $hpc_mode in
job) hpc_run_job "$@" ;;
node)
    hpc_first=$1 hpc_count=$2
    # shellcheck disable=SC1090
    . "$hpc_folder/$hpc_first.env" && rm "$hpc_folder/$hpc_first.env" || exit
    hpc_peers=$WORLD_SIZE
    hpc_await < <(hpc_fork "$hpc_first" "$hpc_count" "$@"; wait)
    ;;
rank)
    hpc_peers=$WORLD_SIZE
    [[ ! $SLURM_STEP_TASKS_PER_NODE =~ ^([0-9]+)(\(x[0-9]+\))?$ ]] || export LOCAL_WORLD_SIZE=${BASH_REMATCH[1]}
    hpc_rank "$SLURM_PROCID" "$SLURM_LOCALID" "$@" 5>&-
    ;;
esac
