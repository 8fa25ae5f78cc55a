#!/bin/sh
# Installs the drivers for MySQL and PostgreSQL in .venv-drivers. One is compiled, which nothing else in .venv needs.
set -eu
cd "$(dirname "$0")/../.."

pins=tests/databases/requirements.txt
wanted=$(.venv/bin/python --version && cat "$pins")
[ "$(cat .venv-drivers/installed 2>/dev/null)" != "$wanted" ] || exit 0

rm -rf .venv-drivers
.venv/bin/uv pip install --quiet --no-deps --python .venv/bin/python --target .venv-drivers --requirement "$pins"
echo "$wanted" >.venv-drivers/installed
