"""Reads runners' events, whose format is in ``remote/runner/journal.py``. Any job could have written to them."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS
from airflow_hpc_provider._core.model.packing import CUT, RunNews

_OUTCOMES = {each.encode(): each for each in (COMPLETED, CUT, *REASONS)}
_MOST_TIMES = 50_000
_HOST = re.compile(rb"\w[\w.-]{0,254}")


class Ending(NamedTuple):
    """Where a runner has put what an attempt left."""

    token: str
    slot: int
    peak_memory_bytes: int
    #: The offset and size of its record, objectives, standard output and standard error.
    places: tuple[int, ...]


def take(news: RunNews, runner: str, lines: bytes) -> None:
    """It blocks, a line at a time."""
    started, ended = defaultdict[bytes, list[int]](list), defaultdict[tuple[bytes, str, int], list[int]](list)
    for line in lines.splitlines():
        with contextlib.suppress(ValueError, KeyError, OverflowError):
            match line.split(b" ", 7):
                case [b"end", token, slot, outcome, code, start, end, _]:
                    ended[token, _OUTCOMES[outcome], int(code)].append(_slot(slot))
                    if len(news.times) < _MOST_TIMES:
                        news.times[int(slot)] = float(start), float(end)
                case [b"start", token, slot, start]:
                    started[token].append(_slot(slot))
                    if len(news.times) < _MOST_TIMES:
                        news.times[int(slot)] = (float(start),)
                case [b"end", token, slot, b"cancelled"]:
                    ended[token, "cancelled", 0].append(_slot(slot))
                case [b"claim", token, *_]:
                    news.claimed[token.decode()].update(map(_slot, line.split()[2:]))
                case [b"on", host] if _HOST.fullmatch(host):
                    news.hosts[runner] = host.decode()
                case [b"note", *_]:
                    news.note = line[5:300].decode(errors="replace")
                case [b"again"]:
                    news.restarted = True
                case [b"bye"]:
                    news.gone.add(runner)
    for token, slots in started.items():
        news.started[token.decode(errors="replace")].update(slots)
    for (token, word, number), slots in ended.items():
        news.ended[runner, token.decode(errors="replace"), word, number].update(slots)


def endings(lines: bytes) -> Iterator[Ending]:
    for line in lines.splitlines():
        if line.startswith(b"end ") and len(words := line.split()) == 16:
            with contextlib.suppress(ValueError):
                yield Ending(words[1].decode(), _slot(words[2]), int(words[7]), tuple(map(int, words[8:])))


def _slot(word: bytes) -> int:
    if not 0 <= (slot := int(word)) < 2**32:
        raise ValueError(word)
    return slot
