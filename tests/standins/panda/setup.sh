#!/usr/bin/env bash
# Makes .venv-idds, which holds the real iDDS server. It cannot share the project's environment:
# with the server installed, every iDDS import demands a server's configuration file.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../../.." && pwd)
venv=$root/.venv-idds
uv=$root/.venv/bin/uv

if ! command -v unzip >/dev/null; then
    echo "iDDS's job wrapper needs unzip. Install it, for example with: apt-get install unzip" >&2
    exit 1
fi

# Test processes that start together must not build it twice.
exec 9<"$here/requirements.txt"
flock 9

# The folder is part of the stamp because an environment does not survive being moved.
stamp=$(echo "$venv" && cat "$here/requirements.txt")
if [[ -x $venv/bin/python && -f $venv/installed && $(<"$venv/installed") == "$stamp" ]]; then
    exit 0
fi

if [[ ! -x $uv ]]; then
    echo "$uv is missing. Make the project's environment first, with uv installed in it." >&2
    exit 1
fi
rm -rf "$venv"
"$uv" venv --quiet --python "$root/.venv/bin/python" "$venv"
"$uv" pip install --quiet --no-deps --python "$venv/bin/python" --requirement "$here/requirements.txt"
echo "$stamp" >"$venv/installed"
