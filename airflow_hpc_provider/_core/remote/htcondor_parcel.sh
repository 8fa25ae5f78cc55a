#!/bin/bash
# For a pool with no shared folder. Each job gets the part of the stage folder that it needs as a parcel, runs it with
# sealed.sh, and leaves its results where HTCondor puts them back into the stage folder.
#
#   htcondor_parcel.sh list TOKEN           in the stage folder: prints a line of files for each element
#   htcondor_parcel.sh run TOKEN ELEMENT    in the job's scratch folder

hpc_revision=${0%/*} hpc_token=tokens/$2
{
    read -r hpc_attempt hpc_timeout _ _ hpc_per_file
    read -r -a hpc_slots
    mapfile -t hpc_rest
} <"$hpc_token/plan" || exit 1

# Adds an upload to hpc_files, or the pieces in which it lies.
hpc_add() {
    local hpc_piece hpc_pieces=$hpc_revision/pieces/${1##*/}
    [ -e "$hpc_pieces" ] || { hpc_files+=,$1; return; }
    hpc_files+=,$hpc_pieces
    [ ! -e "$hpc_pieces.times" ] || hpc_files+=,$hpc_pieces.times
    while read -r hpc_piece; do hpc_files+=,blobs/$hpc_piece; done <"$hpc_pieces"
}

hpc_list() {
    local hpc_slot hpc_file hpc_loaded='' hpc_specs hpc_inputs hpc_carried hpc_source hpc_bundle hpc_blob hpc_always hpc_files
    hpc_always=$hpc_token/launch.sh,$hpc_token/plan
    for hpc_file in "$hpc_revision"/*.*; do hpc_always+=,$hpc_file; done
    for hpc_slot in "${hpc_slots[@]}"; do
        hpc_file=$hpc_revision/specs/$((hpc_slot / hpc_per_file))
        [ "$hpc_file" = "$hpc_loaded" ] || mapfile -t hpc_specs <"$hpc_file" || return
        hpc_loaded=$hpc_file hpc_inputs=() hpc_carried=() hpc_source='' hpc_files=$hpc_always,$hpc_file
        eval "${hpc_specs[hpc_slot % hpc_per_file]}"
        for hpc_bundle in "${hpc_inputs[@]}" "${hpc_carried[@]}" ${hpc_source:+"$hpc_source"}; do
            [ -e "$hpc_revision/bundles/$hpc_bundle" ] || { hpc_add "$hpc_revision/blobs/$hpc_bundle-0.tar"; continue; }
            hpc_files+=,$hpc_revision/bundles/$hpc_bundle
            while read -r -d '' _ && read -r -d '' hpc_blob && read -r -d '' _; do
                hpc_add "${hpc_blob#../../}"
            done <"$hpc_revision/bundles/$hpc_bundle" || return
        done
        printf '%s\n' "$hpc_files"
    done
}

hpc_run() {
    local hpc_slot=${hpc_slots[$2 - 1]} hpc_sealed hpc_code hpc_woken=1
    export PATH HOME=${HOME:-$PWD}
    # Here the job is its submission's only element, and no output can show late.
    printf '%s\n' "$hpc_attempt $hpc_timeout 0 0 $hpc_per_file" "$hpc_slot" "${hpc_rest[@]}" >"$hpc_token/plan" ||
        return
    # HTCondor signals only this process, so the rest get a group that it can be passed on to.
    set -m
    "$BASH" "$hpc_revision/sealed.sh" "$1" "$hpc_slot" "$hpc_attempt" &
    hpc_sealed=$!
    set +m
    trap 'hpc_woken=1; kill -TERM -- "-$hpc_sealed"' TERM
    while [ -n "$hpc_woken" ]; do
        hpc_woken=''
        wait "$hpc_sealed"
        hpc_code=$?
    done

    mkdir -p "results/jobs/$hpc_slot" "results/$hpc_token/ends" &&
        { mv "jobs/$hpc_slot/$hpc_attempt".{out,err} "results/jobs/$hpc_slot" || :; } &&
        { [ "$2" = 1 ] || mv "results/$hpc_token/ends/"{1,"$2"} || :; } &&
        mkdir spent && mv jobs tokens spent
    mv results/jobs results/tokens . || return
    return "$hpc_code"
}

if [ "$1" = list ]; then hpc_list; else hpc_run "$2" "$3"; fi
