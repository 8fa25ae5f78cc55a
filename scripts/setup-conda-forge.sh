#!/bin/sh
# setup-conda-forge.sh PROGRAM[=VERSION] [EXECUTABLE]: installs in .venv-PROGRAM what the tests need and Debian 12 lacks.
set -eu
cd "$(dirname "$0")/.."
program=${1%=*}
prefix=$PWD/.venv-$program
executable=${2:-$program}

if [ -e "$prefix/installed" ] && { [ -x "$prefix/bin/$executable" ] || [ -d "$prefix/$program" ]; }; then
    exit 0
fi

rm -rf "$prefix"
if command -v micromamba >/dev/null; then
    echo "Installing $program in .venv-$program"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$1"
elif installed=$(command -v "$executable"); then
    mkdir -p "$prefix/bin"
    ln -s "$installed" "$prefix/bin/$executable"
else
    echo "The tests need $program. Install it, or micromamba to have it fetched, and try again." >&2
    exit 1
fi
touch "$prefix/installed"
