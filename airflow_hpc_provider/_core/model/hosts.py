"""Lists of nodes as Slurm writes them: ``n[01-03,7],gpu1``."""

import functools
import itertools
import re

PATTERN = r"(?:[\w.,-]|\[\d{1,6}(?:[,-]\d{1,6})*\])+"
_MOST = 20_000


@functools.lru_cache(1024)
def expanded(hosts: str | None) -> tuple[str, ...]:
    """Nothing if it is no such list."""
    if not hosts or not re.fullmatch(PATTERN, hosts, re.ASCII):
        return ()
    names = (
        "".join(parts)
        for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts)
        for parts in itertools.product(*map(_choices, re.split(r"(\[.*?\])", name)))
    )
    return tuple(dict.fromkeys(itertools.islice(names, _MOST)))


def _choices(part: str) -> list[str]:
    if not part.startswith("["):
        return [part]
    spans = (each.split("-") for each in part[1:-1].split(","))
    numbers = (str(n).zfill(len(span[0])) for span in spans for n in range(int(span[0]), int(span[-1]) + 1))
    return list(itertools.islice(numbers, _MOST))
