#!/bin/sh
# Rewrites constraints.txt with the versions that are in .venv.
set -eu
cd "$(dirname "$0")/.."
versions=$(.venv/bin/uv pip freeze --quiet --python .venv/bin/python --exclude-editable --exclude pip --exclude setuptools)
{
    echo "# The versions that the tests run with. Written by scripts/pin-versions.sh."
    echo "$versions" | grep '=='
} >constraints.txt
