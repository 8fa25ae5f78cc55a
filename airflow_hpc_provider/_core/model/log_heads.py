"""The part of a ledger that says how long the stage's logs are."""

import secrets
from typing import Any, Self

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.model.slots import Slots


class LogHead(BaseModel):
    """How much of a paged log counts."""

    id: str = ""
    entries: int = 0
    pages: int = 0
    #: How many of the entries are in the last page.
    last: int = 0
    in_folder: bool = False

    @classmethod
    def new(cls, *, in_folder: bool) -> Self:
        return cls(id=secrets.token_hex(4), in_folder=in_folder)


class OlderLogs(BaseModel):
    """Where formats 1 to 3 kept a stage's jobs and results."""

    revision: str
    journals: dict[str, Any] | None = None
    in_folder: bool = False


class LogHeads(BaseModel):
    """The stage's logs, so that one write of the ledger commits what has been added to them."""

    jobs: LogHead = Field(default_factory=LogHead)
    results: LogHead = Field(default_factory=LogHead)
    #: What completed before a clear, and may be proposed again.
    reusable: LogHead = Field(default_factory=LogHead)
    #: The jobs that have a result, by outcome; and those of them whose result is another run's.
    verdicts: dict[str, Slots] = Field(default_factory=dict)
    reused: Slots = Field(default_factory=Slots)
    #: The file that all results were last written to, and how many there were.
    exported: tuple[str, int] | None = None
    #: Until a worker has converted them.
    older: OlderLogs | None = None

    @classmethod
    def new(cls, *, in_folder: bool) -> Self:
        return cls(**{name: LogHead.new(in_folder=in_folder) for name in ("jobs", "results", "reusable")})
