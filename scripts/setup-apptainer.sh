#!/bin/sh
# Provides .venv-apptainer/bin/apptainer, for the tests of container jobs. Debian 12 has no such package.
set -eu
cd "$(dirname "$0")/.."
prefix=$PWD/.venv-apptainer

if [ -e "$prefix/installed" ] && [ -x "$prefix/bin/apptainer" ]; then
    exit 0
fi

rm -rf "$prefix"
if command -v micromamba >/dev/null; then
    echo "Installing Apptainer in .venv-apptainer"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge 'apptainer>=1.4'
elif installed=$(command -v apptainer); then
    mkdir -p "$prefix/bin"
    ln -s "$installed" "$prefix/bin/apptainer"
else
    echo "The tests need Apptainer. Install it, or micromamba to have it fetched, and try again." >&2
    exit 1
fi
touch "$prefix/installed"
