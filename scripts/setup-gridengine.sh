#!/bin/bash
# Unpacks Debian 12's Grid Engine for tests/rigs/gridengine.py.
#
# It is not installed, which would bring a mail server and a cell of its own, and put a qsub on everybody's PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
# Root's tests run it as another user, who may not be able to reach this folder.
if [ "$(id -u)" = 0 ]; then prefix=/opt/airflow-hpc-tests/gridengine; else prefix=$(pwd -P)/.venv-gridengine; fi
umask 022
root=$prefix/root
[ "$(cat "$prefix/installed" 2>/dev/null)" != "$prefix" ] || exit 0

echo "Unpacking Grid Engine in $prefix"
rm -rf "$prefix"
scripts/unpack-debian.sh bookworm "$root" gridengine-master gridengine-exec gridengine-client
libraries=$root/usr/lib/$(uname -m)-linux-gnu
loader=$(find "$libraries" -name 'ld-linux*' -print -quit)
mkdir "$prefix/bin"
for file in "$root"/usr/lib/gridengine/*; do
    patchelf --print-interpreter "$file" >/dev/null 2>&1 || continue
    program=$prefix/bin/$(basename "$file" .bin)
    patchelf --output "$program" --set-interpreter "$loader" \
        --force-rpath --set-rpath "$root/usr/lib/gridengine:$libraries" "$file"
done
patchelf --remove-rpath "$root"/usr/lib/gridengine/libspool?.so
# Debian's build loads its spooling library from a fixed folder. Without that, the search path is used.
LC_ALL=C sed -i 's|/usr/lib/gridengine/%s%s\x00|%s%s\x00/usr/lib/gridengine\x00|' \
    "$prefix"/bin/* "$root"/usr/lib/gridengine/libspool?.so
chmod +x "$prefix"/bin/*
echo "$prefix" >"$prefix/installed"
