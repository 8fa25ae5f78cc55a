# shellcheck shell=bash disable=SC2034
# Finds or builds the environments that jobs ask for. Its functions are called in a stage folder, but for the last
# two, which are called in the work_dir. There, .environments-<uid> has:
#
#   <content>-<platform>/N.by   a link to the stage's folder for build N. Making it is the lock, so none is ever broken
#   <content>-<platform>/N/     env/; its files and their sum; packages; used; and ready, which is written last
#   nodes/<alias>               a link to the <content>-<platform> that a job has found on a certain kind of node
#
# A stage has environments/<key>, a link to N, and environments/<key>.build with the log and outcome of getting it.

hpc_find_store() {
    hpc_store=$(cd "$1" && pwd -P)/.environments-$UID
    [[ -d $hpc_store && -O $hpc_store && ! -L $hpc_store ]]
}

hpc_sum() { (cd "$1/env" && xargs -0 stat -c %s <../files | cksum) 2>/dev/null; }

# Every file that was installed is there, at its size.
hpc_is_whole() { [[ -e $1/ready && -s $1/sum && $(hpc_sum "$1") = "$(<"$1/sum")" ]]; }

# Whether somebody works for the <key>.build folder $1. From another host, only its heartbeat tells.
hpc_is_alive() {
    local hpc_host hpc_pid
    [ ! -e "$1/outcome" ] && read -r hpc_host hpc_pid <"$1/process" || return
    [ "$hpc_host" != "$HOSTNAME" ] || { kill -0 "$hpc_pid" && ! grep -q '^State:.Z' "/proc/$hpc_pid/status"; } || return
    [ -n "$(find "$1/process" -mmin -2)" ]
} 2>/dev/null

# Sets hpc_last to the number of the newest build in the folder $1.
hpc_find_last() {
    local hpc_each
    hpc_last=0
    for hpc_each in "$1"/[0-9]*; do
        hpc_each=${hpc_each##*/} hpc_each=${hpc_each%.by}
        [[ $hpc_each = *[!0-9]* ]] || ((hpc_each <= hpc_last)) || hpc_last=$hpc_each
    done
}

# hpc_take KEY BUILD gives the stage a build, if that is whole. It counts as used first, so that no sweep takes it.
hpc_take() {
    [ -e "$2/ready" ] && touch "$2/used" && hpc_is_whole "$2" || return
    [ "$(readlink "environments/$1")" = "$2" ] || ln -sfn "$2" "environments/$1" || return
    touch -h "environments/$1"
    hpc_end "$1" ready
}

hpc_end() { echo "$2" >"environments/$1.build/outcome.$$" && mv -f "environments/$1.build"/outcome{".$$",}; }

# hpc_prepare KEY REVISION
hpc_prepare() {
    local hpc_folder=environments/$1.build hpc_name
    mkdir -p "$hpc_folder/work" && rm -rf "$hpc_folder"/{outcome,stop,process,python.json,check*} || return
    : >"$hpc_folder/log" && : >"$hpc_folder/wanted" && cp "revisions/$2/$1/names" "$hpc_folder" || return
    for hpc_name in environments.sh use_environment.sh; do
        cp "revisions/$2/$hpc_name" "environments/.$$" && mv -f "environments/.$$" "environments/$hpc_name" || return
    done
}

# hpc_step STEP NICENESS runs a step of build_environment.sh as payload.sh would run the job.
hpc_step() (
    cd "$hpc_folder/work" || exit
    export HPC_STEP=$1 HPC_RECIPE=$hpc_recipe HPC_BUILD=$hpc_folder HPC_ENVIRONMENTS=$hpc_store HPC_TARGET=$hpc_new/env
    export HPC_ATTEMPT=1 HPC_SLICE=1 HPC_REPORTS=/dev/null HPC_PARAMS=$hpc_folder/params.json HPC_OBJECTIVES=$hpc_folder/objectives.json
    # shellcheck disable=SC2016
    exec nice -n "$2" "$BASH" -c '. "$1/payload.sh"' "$hpc_folder/build.payload" "${hpc_recipe%/*}" "$hpc_folder" \
        9< <(printf 'hpc_token=%s %s\n' "$hpc_key" "$(<"$hpc_recipe/spec")")
)

hpc_remove() { chmod -R u+w "$1" 2>/dev/null; rm -rf "$1"; }

hpc_list_packages() (
    shopt -s nullglob
    sed -n 's/^version *= */python /p' "$1/pyvenv.cfg" 2>/dev/null
    for hpc_each in "$1"/conda-meta/*.json "$1"/lib*/python*/site-packages/*.{dist,egg}-info; do echo "${hpc_each##*/}"; done
)

# Python writes its bytecode again if that is missing.
hpc_seal() {
    hpc_list_packages "$hpc_new/env" >"$hpc_new/packages" && cp "$hpc_recipe/variables" "$hpc_new" &&
        echo "$HOSTTYPE" >"$hpc_new/machine" &&
        (cd "$hpc_new/env" && find . -name __pycache__ -prune -o ! -type d -print0) >"$hpc_new/files" &&
        hpc_sum "$hpc_new" >"$hpc_new/sum" && chmod -R a-w "$hpc_new/env" && : >"$hpc_new/ready"
}

# Ends all our processes when the build is stopped, when nobody has asked for $1 minutes, or when its shell is killed.
hpc_watch() {
    while kill -0 $$ && [[ -d $hpc_folder && ! -e $hpc_folder/stop ]] &&
        { (($1 == 0)) || [ -n "$(find "$hpc_folder/wanted" -mmin "-$1")" ]; }; do
        touch -c "$hpc_folder/process"
        sleep 2
    done
    ! kill -0 $$ || hpc_end "$hpc_key" stopped
    kill -KILL 0
} >/dev/null 2>&1

hpc_get() {
    local hpc_home hpc_last hpc_each hpc_code
    hpc_find_store .. || mkdir -m 700 "$hpc_store" 2>/dev/null
    hpc_find_store .. || { echo "$hpc_store cannot be made, or is not a folder of this account's" && return 1; }
    hpc_step describe 0 || return
    hpc_home=$(cksum <"$hpc_folder/platform") && hpc_home=$hpc_store/$(<"$hpc_recipe/content")-${hpc_home%% *} || return
    if [ -n "$1" ]; then
        mkdir -p "$hpc_store/nodes" && ln -sfn "$hpc_home" "$hpc_store/nodes/$1" && ln -sfn "$hpc_store/nodes/$1" "$hpc_folder/alias"
    fi
    while mkdir -p "$hpc_home"; do
        hpc_find_last "$hpc_home"
        # Whether it is alive is asked first, since it may end just then.
        if [[ ! -e $hpc_home/$hpc_last/ready && ! $hpc_home/$hpc_last.by -ef $hpc_folder ]] && hpc_is_alive "$hpc_home/$hpc_last.by"; then
            sleep 1
            continue
        fi
        hpc_take "$hpc_key" "$hpc_home/$hpc_last" && return
        hpc_new=$hpc_home/$((hpc_last + 1))
        ln -sn "$hpc_folder" "$hpc_new.by" 2>/dev/null && break
        [ -L "$hpc_new.by" ] || { echo "nothing can be written in $hpc_home" && return 1; }
    done
    # One that was ready once may have jobs running in it.
    for hpc_each in "$hpc_home"/*[0-9]; do [[ ! -d $hpc_each || -e $hpc_each/used ]] || hpc_remove "$hpc_each"; done
    mkdir "$hpc_new" && hpc_step install 10 && hpc_seal && hpc_take "$hpc_key" "$hpc_new" && return
    hpc_code=$?
    hpc_remove "$hpc_new"
    return "$hpc_code"
}

# hpc_provide KEY REVISION MINUTES ALIAS is all of a process group, which it ends.
hpc_provide() {
    local hpc_key=$1 hpc_folder=$PWD/environments/$1.build hpc_recipe=$PWD/revisions/$2/$1 hpc_new='' hpc_code
    hpc_watch "$3" &
    hpc_get "$4"
    hpc_code=$?
    if ((hpc_code > 128)); then
        hpc_end "$1" killed
    elif ((hpc_code)); then
        if [ -s "$hpc_folder/python.json" ]; then hpc_end "$1" offline; else hpc_end "$1" failed; fi
    fi
    ((hpc_code)) || rm -rf "$hpc_folder/wheels"
    kill -KILL 0
}

# hpc_spawn KEY REVISION MINUTES [ALIAS]
hpc_spawn() {
    hpc_prepare "$1" "$2" || return
    set -m
    # shellcheck disable=SC2016
    nohup "$BASH" -c '. "revisions/$2/environments.sh" && hpc_provide "$@"' airflow-hpc-environment "$@" \
        </dev/null >>"environments/$1.build/log" 2>&1 &
    set +m
    echo "$HOSTNAME $!" >"environments/$1.build/process"
}

# hpc_start KEY REVISION MINUTES builds on this host, in the background.
hpc_start() { hpc_is_alive "environments/$1.build" || { hpc_spawn "$@" && disown; }; }

# hpc_build_here KEY REVISION ALIAS is a job's command.
hpc_build_here() {
    hpc_spawn "$1" "$2" 0 "$3" || return
    # shellcheck disable=SC2064
    trap "kill -KILL -- -$!" TERM INT HUP
    wait "$!" 2>/dev/null
    return 0
}

# hpc_adopt KEY REVISION ALIAS takes what an earlier job has built, if it is there.
hpc_adopt() {
    local hpc_home hpc_last
    hpc_prepare "$1" "$2" || return
    hpc_find_store .. && hpc_home=$(readlink "$hpc_store/nodes/$3") || return 0
    ln -sfn "$hpc_store/nodes/$3" "environments/$1.build/alias"
    hpc_find_last "$hpc_home"
    hpc_take "$1" "$hpc_home/$hpc_last" || :
}

# hpc_report SECONDS KEY... waits for so long at most. Then it prints for each a NUL and how it stands; and for one that
# is ready the names that were asked for, an empty line, and its packages.
hpc_report() {
    local hpc_until=$((SECONDS + $1)) hpc_key hpc_folder hpc_word
    shift
    for hpc_key; do
        hpc_folder=environments/$hpc_key.build hpc_word=killed
        touch -c "$hpc_folder/wanted"
        while hpc_is_alive "$hpc_folder"; do
            ((SECONDS < hpc_until)) || { hpc_word=building && break; }
            echo
            sleep 0.05
        done
        [ ! -e "$hpc_folder/outcome" ] || hpc_word=$(<"$hpc_folder/outcome")
        printf '\0%s\n' "$hpc_word"
        [ "$hpc_word" != ready ] || { cat "$hpc_folder/names" && echo && cat "environments/$hpc_key/packages"; }
    done
    return 0
}

hpc_time_of() { stat -c %Y "$1/used" 2>/dev/null || stat -c %Y "$1"; }

# Whether the stage folder $1 has yet to submit, or has a submission with a job that has left no record.
hpc_has_jobs_left() {
    local hpc_plan hpc_slots hpc_ends
    set -- "$1"/tokens/*/plan
    for hpc_plan; do
        { read -r _ && read -r -a hpc_slots; } <"$hpc_plan"
        hpc_ends=("${hpc_plan%/*}"/ends/*)
        ((${#hpc_ends[@]} >= ${#hpc_slots[@]})) || return 0
    done
    (($# == 0))
}

# Prints three fields for each build that nobody works on: when it was used, its path, and an empty one. Then for each
# stage's link: its time, or 0 if the stage has no jobs left; its target; and the stage folder.
hpc_list() {
    local hpc_each hpc_time
    hpc_find_store . || return 0
    shopt -s nullglob
    for hpc_each in "$hpc_store"/*-*/*[0-9]; do
        hpc_is_alive "$hpc_each.by" || printf '%s\0' "$(hpc_time_of "$hpc_each")" "$hpc_each" ''
    done
    for hpc_each in "$PWD"/*/environments/*; do
        [ -L "$hpc_each" ] || continue
        if hpc_has_jobs_left "${hpc_each%/*/*}"; then hpc_time=$(stat -c %Y "$hpc_each"); else hpc_time=0; fi
        printf '%s\0' "$hpc_time" "$(readlink "$hpc_each")" "${hpc_each%/*/*}"
    done
}

# hpc_discard BUILD TIME
hpc_discard() {
    hpc_find_store . && [[ $1 = "$hpc_store"/* && $(hpc_time_of "$1") = "$2" ]] || return 0
    rm -f "$1/ready"
    # A stage may have taken it between those two lines.
    [[ ! -e $1/used || $(hpc_time_of "$1") = "$2" ]] || { : >"$1/ready" && return; }
    chmod -R u+w "$1"
    # Each file is named, since a large environment can take longer to remove than command_timeout allows.
    rm -rvf "$1" | sed -n '0~500s/.*//p'
    [ ! -e "$1" ] || return
    rm -f "$1.by"
    compgen -G "${1%/*}/*[0-9]" >/dev/null || { find "${1%/*}" -type l -mmin +60 -delete && rmdir "${1%/*}"; } 2>/dev/null
    echo removed
}
