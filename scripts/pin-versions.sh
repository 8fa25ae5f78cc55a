#!/bin/sh
# Rewrites constraints.txt with the versions that are in .venv; or, given RELEASE, constraints-RELEASE.txt from .venv-RELEASE.
set -eu
cd "$(dirname "$0")/.."
suffix=${1:+-$1}
versions=$(".venv$suffix/bin/uv" pip freeze --quiet --python ".venv$suffix/bin/python" --exclude-editable --exclude pip --exclude setuptools)
{
    echo "# The versions that the tests run with. Written by scripts/pin-versions.sh."
    echo "$versions" | grep '=='
} >"constraints$suffix.txt"
