#!/bin/bash
# Unpacks HTCondor for tests/rigs/htcondor.py.
#
# Debian 12 has none, so it comes from the next suite and is not installed. Each program is pointed at that suite's
# own loader and libraries.
set -euo pipefail
cd "$(dirname "$0")/.."
# Root's tests run it as another user, who may not be able to reach this folder.
if [ "$(id -u)" = 0 ]; then prefix=/opt/airflow-hpc-tests/htcondor; else prefix=$(pwd -P)/.venv-htcondor; fi
umask 022
root=$prefix/root
[ "$(cat "$prefix/installed" 2>/dev/null)" != "$prefix" ] || exit 0

echo "Unpacking HTCondor in $prefix"
rm -rf "$prefix"
scripts/unpack-debian.sh trixie "$root" condor
libraries=$root/usr/lib/$(uname -m)-linux-gnu
loader=$(find "$libraries" -name 'ld-linux*' -print -quit)
mkdir "$prefix/bin"
for file in "$root"/usr/{bin,sbin,libexec/condor}/condor_*; do
    patchelf --print-interpreter "$file" >/dev/null 2>&1 || continue
    patchelf --output "$prefix/bin/${file##*/}" --set-interpreter "$loader" \
        --force-rpath --set-rpath "$root/usr/lib:$root/usr/lib/condor:$libraries" "$file"
done
chmod +x "$prefix"/bin/*
CONDOR_CONFIG=/dev/null "$prefix/bin/condor_version" >/dev/null
echo "$prefix" >"$prefix/installed"
