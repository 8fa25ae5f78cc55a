#!/bin/sh
# Installs Airflow's Amazon and OpenLineage providers, and moto, in .venv-extras. Only one Airflow gets that folder on
# its path: in .venv, they would slow the start of every other.
set -eu
cd "$(dirname "$0")/../.."

pins=tests/daily/requirements.txt
wanted=$(.venv/bin/python --version && cat "$pins")
[ "$(cat .venv-extras/installed 2>/dev/null)" != "$wanted" ] || exit 0

rm -rf .venv-extras
.venv/bin/uv pip install --quiet --no-deps --compile-bytecode --python .venv/bin/python --target .venv-extras --requirement "$pins"
echo "$wanted" >.venv-extras/installed
