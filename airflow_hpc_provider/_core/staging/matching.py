"""Finds the paths that globs match on a cluster, for many globs in one command."""

from collections.abc import Sequence

from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable

MOST_MATCHES = 10_000


async def match_paths(transport: Transport, patterns: Sequence[str]) -> dict[str, list[str]]:
    """Absolute and sorted, and at most one more than ``MOST_MATCHES``. Relative globs start from the home folder."""
    reply = await transport.run(
        "cd ~; shopt -s nullglob globstar 2>/dev/null; IFS=\n"
        f"for pattern in {' '.join(map(quote_path, patterns))}; do\n"
        '    if [ -e "$pattern" ]; then set -- "$pattern"; else set -- $pattern; fi\n'
        f'    for path in "${{@:1:{MOST_MATCHES + 1}}}"; do\n'
        '        [[ $path = /* ]] || path=$PWD/$path; [ ! -e "$path" ] || printf \'%s\\0\' "$path"\n'
        "    done; printf '\\0'\n"
        "done"
    )
    matches: list[list[str]] = [[]]
    for path in reply.out.decode(errors="replace").split("\0")[:-1]:
        if path:
            matches[-1].append(path)
        else:
            matches.append([])
    if len(matches) != len(patterns) + 1:
        raise ClusterUnreachable(f"{transport.where} could not be asked for files: {reply.complaint}")
    return dict(zip(patterns, map(sorted, matches), strict=False))
