#!/bin/sh
# Installs the package in .venv, at the versions in constraints.txt. With "dev", also what the tests need.
# With "dev RELEASE", in .venv-RELEASE at the versions in constraints-RELEASE.txt.
set -eu
cd "$(dirname "$0")/.."

release=${2:-}
venv=.venv${release:+-$release}
pins=constraints${release:+-$release}.txt

if [ "${1:-}" = dev ]; then
    stamp=$venv/installed-dev
    set -- --editable '.[panda,testing]' --group dev
else
    stamp=$venv/installed
    set -- --editable '.[testing]'
fi

# The folder counts because an environment does not survive being moved.
wanted=$(pwd -P && cat pyproject.toml "$pins" | cksum)
if [ -x "$venv/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
    exit 0
fi

python=${PYTHON:-python3}
if [ ! -x "$venv/bin/python" ] || [ ! -x "$venv/bin/uv" ]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "Python 3.11 or newer is needed. Name one, as in: make PYTHON=python3.12 ..." >&2
        exit 1
    fi
    echo "Making $venv"
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$pins" uv
fi

if [ "$release" = 3.4.1 ]; then
    # Its parts are released, but not yet the apache-airflow package that asks for them.
    grep -E '^apache-airflow-(core|task-sdk)==' "$pins" >"$venv/overrides.txt"
    set -- "$@" --override "$venv/overrides.txt"
fi

echo "Installing Python packages in $venv"
# Airflow starts several times faster from bytecode.
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode --constraint "$pins" "$@"
echo "$wanted" >"$stamp"
echo "$wanted" >"$venv/installed"
