#!/bin/bash
# Runs the one job of a sealed folder, then sets aside what must travel back, since no file system is shared.
#
#   sealed.sh TOKEN SLOT ATTEMPT
#
# results/ mirrors the stage folder: the exit record, the objectives, and the outputs as if they had been
# written in the job's own folder. The verdict, which is the record's first line, appears last.

hpc_revision=$(cd "${0%/*}" && pwd) || exit 1
cd "${hpc_revision%/*/*}" || exit 1
hpc_token=$1 hpc_job=jobs/$2 hpc_attempt=$3
hpc_record=tokens/$hpc_token/ends/1

# A service may run the job again in the same folder, and may have dropped empty folders.
rm -rf results verdict.txt "$hpc_record"
mkdir -p "${hpc_record%/*}" || exit 1

hpc_keep() {
    mkdir -p "results/${2%/*}" || return
    [ -e "results/$2" ] || ln -L "$1" "results/$2" 2>/dev/null || cp -L "$1" "results/$2"
}

hpc_gather() {
    local hpc_line hpc_folder hpc_output hpc_size hpc_file
    for _ in 1 2 3; do
        IFS= read -r hpc_line && printf '%s\n' "$hpc_line" || return
    done
    IFS= read -r -d '' hpc_folder && printf '%s\0' "$hpc_job/work" || return
    # A list that is too long to be read is left without its end.
    if (($(wc -c <"$hpc_record") <= 4194304)); then
        while IFS= read -r -d '' hpc_output && IFS= read -r -d '' hpc_size && IFS= read -r -d '' hpc_file; do
            [[ $hpc_size != f* ]] || hpc_keep "$hpc_folder/$hpc_file" "$hpc_job/work/$hpc_file" || return
            printf '%s\0' "$hpc_output" "$hpc_size" "$hpc_file"
        done
        printf 'end\0'
    fi
    for hpc_file in "$hpc_job/$hpc_attempt".objectives.*; do
        [ ! -f "$hpc_file" ] || hpc_keep "$hpc_file" "$hpc_file" || return
    done
}

# To outlive a TERM, so that a job which was stopped still tells how far it came.
trap : TERM
"$BASH" "$hpc_revision/wrapper.sh" "$hpc_token" sealed 1
hpc_code=$?

if ! { mkdir -p "results/${hpc_record%/*}" && hpc_gather <"$hpc_record" >"results/$hpc_record" &&
    head -n 1 "$hpc_record" >verdict.txt; }; then
    echo "airflow-hpc: cannot set the job's results aside; is the disk full?" >&2
    rm -f "results/$hpc_record" verdict.txt
    exit $((hpc_code ? hpc_code : 1))
fi
exit "$hpc_code"
