"""What became of a submission, as a scheduler tells the engine."""

from dataclasses import dataclass

from airflow_hpc_provider.exceptions import HpcError


@dataclass(frozen=True)
class Accepted:
    native_id: str
    #: Jobs that were turned down, though the others were taken, and why.
    refused: frozenset[int] = frozenset()
    reason: str | None = None


@dataclass(frozen=True)
class Rejected:
    """It will never run, and sending it again is of no use."""

    reason: str


@dataclass(frozen=True)
class Full:
    """It will never run, because the site takes no more jobs for now."""

    reason: str
    #: Where they are known: how many jobs the site would take, and how many it allows in all.
    room: int | None = None
    limit: int | None = None


@dataclass(frozen=True)
class NotSent:
    """No send of it has started a job, or ever will. The engine plans its jobs anew, and then raises ``error``."""

    error: HpcError | None = None
    #: From now on, the most jobs to put in one submission.
    batch_limit: int | None = None


@dataclass(frozen=True)
class Unknown:
    """It may exist, or may yet arrive. The engine looks it up before it sends it again, and raises ``error``."""

    reason: str
    error: HpcError | None = None


Answer = Accepted | Rejected | Full | NotSent | Unknown
