# shellcheck shell=bash disable=SC2015,SC2154,SC2034,SC1091
# For a job that works on its node's own disk. payload.sh calls hpc_make_scratch, and outputs.sh the rest.
#
# On the node, <base>/airflow-hpc-<stage>-<slot>/ has work/, owner, and ready once an earlier attempt's files are back.
# What returns is copied to <job>/returning/ and then moved into <job>/work. <job>/returned/ is left, with:
#
#   entries      the names that came back, since a script's logs may lie beside them
#   untouched    only if the whole folder did: the files that match an output and are not the job's work

hpc_give_up() {
    printf 'exit_code did not start: %s' "$1" >"$hpc_prefix.problem"
    echo "airflow-hpc: $1" >&2
    exit 1
}

hpc_remove() { rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwX -- "$@" && rm -rf -- "$@"; }; }

# Sets hpc_base. A site names its disk in a variable that only the job knows, and nothing else is expanded.
hpc_choose_disk() {
    local hpc_rest=$hpc_scratch hpc_key hpc_value hpc_pair hpc_pattern='^([^$]*)[$]([{][A-Za-z0-9_]+[}]|[A-Za-z0-9_]+)(.*)$'
    hpc_base=${SLURM_TMPDIR:-${PBS_JOBFS:-${TMPDIR:-/tmp}}}
    [ "$hpc_scratch" != auto ] || return 0
    hpc_base=''
    while [[ $hpc_rest =~ $hpc_pattern ]]; do
        hpc_key=${BASH_REMATCH[2]//[\{\}]/} hpc_rest=${BASH_REMATCH[3]}
        hpc_value=${!hpc_key}
        for hpc_pair in "${hpc_env[@]}"; do [ "${hpc_pair%%=*}" != "$hpc_key" ] || hpc_value=${hpc_pair#*=}; done
        [ -n "$hpc_value" ] || hpc_give_up "its scratch folder is $hpc_scratch, and $hpc_key is not set on $HOSTNAME"
        hpc_base+=${BASH_REMATCH[1]}$hpc_value
    done
    hpc_base+=$hpc_rest
}

# A job that was killed could not remove its folder, so the next one on the node does.
hpc_remove_abandoned() {
    local hpc_folder hpc_where hpc_pid
    for hpc_folder in "$hpc_base"/airflow-hpc-*/; do
        [ -O "$hpc_folder" ] && read -r hpc_where hpc_pid <"$hpc_folder/owner" || continue
        [ "$hpc_where" != "$hpc_host" ] || kill -0 "$hpc_pid" || hpc_remove "${hpc_folder%/}"
    done
} 2>/dev/null

# Can be repeated after a kill at any point.
hpc_move_in() {
    [ -d "$hpc_job/returning" ] || return 0
    if [ -e "$hpc_job/returned/entries" ]; then
        (cd "$hpc_job/work" && { xargs -0 -r chmod -fR u+rwX <../returned/entries; xargs -0 -r rm -rf <../returned/entries; }) ||
            return
    fi
    rm -rf "$hpc_job/returned" && mkdir -p "$hpc_job/work" &&
        find "$hpc_job/returning/work" -mindepth 1 -maxdepth 1 -type d ! -perm -200 -exec chmod u+w {} + &&
        find "$hpc_job/returning/work" -mindepth 1 -maxdepth 1 -exec mv -f -t "$hpc_job/work" {} + &&
        mv "$hpc_job/returning" "$hpc_job/returned"
}

# The copies are new files, so the inputs among the outputs are noted afresh.
hpc_restore() {
    local hpc_kind hpc_facts hpc_path
    local -A hpc_untouched=()
    while IFS= read -r -d '' hpc_path; do
        [[ ! -e $hpc_job/work/$hpc_path && ! -L $hpc_job/work/$hpc_path ]] || printf '%s\0' "$hpc_job/work/$hpc_path"
    done <"$hpc_job/returned/entries" | xargs -0 -r cp -dR --preserve=mode,timestamps,links -t . || return
    while IFS= read -r -d '' hpc_kind && IFS= read -r -d '' hpc_path; do
        hpc_untouched[$hpc_path]=$hpc_kind
    done <"$hpc_job/returned/untouched"
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' hpc_path; do
        hpc_kind=${hpc_untouched[$hpc_path]}
        [ -z "$hpc_kind" ] || { hpc_remember "$hpc_kind" "$hpc_facts" "$hpc_path" && printf '%s\0' "$hpc_kind" "$hpc_key"; }
    done < <(hpc_describe_outputs) >"$hpc_job/before"
    # A write within the same tick of the file system would leave no trace.
    sleep 0.02
}

# In a subshell. The folder has the same path in each attempt, since a checkpoint may hold it.
hpc_make_scratch() {
    local hpc_stage=${hpc_job%/*/*}
    . "$hpc_revision/files.sh"
    hpc_prefix=${0%.payload}
    : >"$hpc_prefix.scratch"
    [ -z "$hpc_member" ] || hpc_give_up "the parts of a script's own array share one folder, so it cannot have scratch"
    hpc_choose_disk
    read -r hpc_host 2>/dev/null </proc/sys/kernel/random/boot_id
    hpc_host=${hpc_host:-$HOSTNAME}-$(readlink /proc/self/ns/pid)
    hpc_remove_abandoned
    hpc_top=$hpc_base/airflow-hpc-${hpc_stage##*/}-${hpc_job##*/}
    if ! { [[ $hpc_base = /* ]] && mkdir -p "$hpc_base" && { mkdir -m 700 "$hpc_top" 2>/dev/null || hpc_top=$(mktemp -d "$hpc_top.XXXXXX"); } &&
        printf %s "$hpc_top" >"$hpc_prefix.scratch" && echo "$hpc_host $PPID" >"$hpc_top/owner" &&
        mkdir "$hpc_top/work" && cd "$hpc_top/work"; }; then
        hpc_give_up "no folder can be made in $hpc_base on $HOSTNAME. Give scratch another folder"
    fi
    hpc_move_in && if [ -e "$hpc_job/returned/untouched" ]; then hpc_restore; else rm -f "$hpc_job"/{staged,before}; fi ||
        hpc_give_up "the files of its last attempt could not be copied to $hpc_base on $HOSTNAME; is that disk full?"
    : >"$hpc_top/ready"
}

# Goes to where the job has worked. Without that folder, whatever is in the job's own is an earlier attempt's.
hpc_visit_scratch() {
    hpc_home=$PWD hpc_disk='' hpc_patience=0
    IFS= read -r -d '' hpc_disk 2>/dev/null <"$hpc_prefix.scratch"
    [[ -z $hpc_problem && -e $hpc_disk/ready ]] && mkdir -p "$hpc_disk/work" && cd "$hpc_disk/work" && return
    hpc_outputs=() hpc_taken=()
    ((hpc_code)) || hpc_code=1 hpc_problem="exit_code its scratch folder on $HOSTNAME was removed while it ran"
}

# Its outputs, and what other jobs take, with links followed: their targets are about to go.
hpc_pack_results() {
    local hpc_at hpc_path
    {
        cat "$hpc_prefix.listed"
        for ((hpc_at = 0; hpc_code == 0 && hpc_at < ${#hpc_taken[@]}; hpc_at += 3)); do
            hpc_match "${hpc_taken[hpc_at + 1]}"
            hpc_for_matches hpc_describe 0
        done
    } | while IFS= read -r -d '' _ && IFS= read -r -d '' _ && IFS= read -r -d '' hpc_path; do
        [ -z "$hpc_path" ] || printf '%s\0' "${hpc_path%/}"
    done | LC_ALL=C sort -zu | tar -c -f - --format=posix --sparse -h --hard-dereference --no-recursion --null -T -
}

hpc_list_untouched() {
    local hpc_facts hpc_path hpc_kind
    [ "${#hpc_before[@]}" != 0 ] || return 0
    while IFS= read -r -d '' _ && IFS= read -r -d '' hpc_facts && IFS= read -r -d '' hpc_path; do
        hpc_remember link "$hpc_facts" "$hpc_path"
        hpc_kind=${hpc_before[$hpc_key]:-${hpc_before["$hpc_facts $hpc_path"]}}
        [ -z "$hpc_kind" ] || printf '%s\0' "$hpc_kind" "$hpc_path"
    done < <(hpc_describe_outputs)
}

# hpc_copy_back INTO WHOLE, in a subshell. A scheduler that ends the job leaves it some seconds yet.
hpc_copy_back() {
    trap '' TERM HUP INT USR1 USR2 ALRM XCPU
    set -o pipefail
    mkdir -p "$1/work" || return
    if (($2)); then
        cp -dR --preserve=mode,timestamps,links . "$1/work" && hpc_list_untouched >"$1/untouched"
    else
        hpc_pack_results | tar -xpo -f - --delay-directory-restore --warning=no-timestamp -C "$1/work"
    fi && cd "$1/work" && find . -mindepth 1 -maxdepth 1 -print0 >../entries
}

# hpc_come_back WHOLE MARGIN leaves the job's files in its own folder, and goes there. The earlier attempt's stay until
# then. MARGIN is given if the job was stopped for this.
hpc_come_back() {
    local hpc_said hpc_into=$hpc_job/returning.part
    if [ "$PWD" != "$hpc_home" ]; then
        # Only here can it be told which files the job has written.
        if hpc_said=$(
            exec 2>&1
            hpc_remove "$hpc_into" && { hpc_list_all; :; } >"$hpc_prefix.listed" && (hpc_copy_back "$hpc_into" "$1") &&
                mv "$hpc_into" "$hpc_job/returning" && hpc_move_in
        ); then
            hpc_listed=$hpc_prefix.listed
            ((!${2:-0})) || hpc_problem="timeout was stopped $2 s before its walltime, to bring its files back from scratch"
        else
            hpc_remove "$hpc_into"
            rm -f "$hpc_disk/owner"
            hpc_said=${hpc_said%%$'\n'*}
            hpc_problem="exit_code its files could not be brought back (${hpc_said:0:300}). They stay in $hpc_disk/work on $HOSTNAME"
            hpc_outputs=() hpc_taken=() hpc_disk='' hpc_code=$((hpc_code ? hpc_code : 1))
        fi
    fi
    cd "$hpc_home" || return
    [ -z "$hpc_disk" ] || hpc_remove "$hpc_disk"
}
