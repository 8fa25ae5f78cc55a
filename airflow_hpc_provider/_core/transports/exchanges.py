"""Lets ``airflow hpc check`` see what is said to a cluster, and what it answers. Otherwise nothing is kept."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Exchange:
    """It can hold secrets."""

    channel: str
    sent: object
    received: object = None
    error: str | None = None
    at: float = field(default_factory=time.time)


# Not a context variable, since the watcher's tasks each have a context of their own.
_recordings: list[list[Exchange]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[Exchange]]:
    exchanges: list[Exchange] = []
    _recordings.append(exchanges)
    try:
        yield exchanges
    finally:
        _recordings.pop()


@contextlib.contextmanager
def exchange(channel: str, sent: object) -> Iterator[Exchange]:
    """The block sets ``received``."""
    made = Exchange(channel, sent)
    for exchanges in _recordings:
        exchanges.append(made)
    try:
        yield made
    except Exception as error:
        made.error = f"{type(error).__name__}: {error}"
        raise
