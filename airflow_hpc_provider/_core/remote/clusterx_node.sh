# shellcheck shell=bash disable=SC2154
# The command of a clusterx job that has no shared folder. It unpacks a sealed folder, runs it, and prints what
# must come back into the platform's log, on lines that begin with $hpc_mark: an archive, then the verdict,
# which so survives where only a log's last lines are kept.
#
# Set before this text: hpc_mark, hpc_rank, hpc_archive (base64), hpc_out, hpc_err and hpc_objectives_limit.

hpc_root=$(mktemp -d) && cd "$hpc_root" || exit 1
trap 'cd /; rm -rf "$hpc_root"' EXIT
printf '%s' "$hpc_archive" | base64 -d | tar -xzmo -f - || exit 1
mkdir -p "${hpc_out%/*}" || exit 1

bash run.sh &
hpc_job=$!
trap 'kill -TERM "$hpc_job" 2>/dev/null' TERM
tail -q -n +1 -s 0.2 -F --pid="$hpc_job" "$hpc_out" "$hpc_err" 2>/dev/null &
until wait; do :; done

[ -s verdict.txt ] || exit 1
hpc_verdict=$(<verdict.txt)
hpc_code=1
[[ $hpc_verdict != *' code=0 term=0 timeout=0 '* ]] || hpc_code=0

echo
if [ "$hpc_rank" = 0 ]; then
    find results -name '*.objectives.*' -size +"$hpc_objectives_limit"c -delete
    mkdir -p "results/${hpc_out%/*}"
    for hpc_log in "$hpc_out" "$hpc_err"; do tail -c 8192 "$hpc_log" >"results/$hpc_log"; done
    tar -czf - results | base64 -w 4000 | sed "s/^/$hpc_mark/"
    echo "$hpc_mark$hpc_verdict"
fi
exit "$hpc_code"
