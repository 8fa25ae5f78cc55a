"""What ``airflow hpc`` learns of a cluster: whether it works, and what of ours is on it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from airflow_hpc_provider._core.model.faults import AccessDenied, CredentialExpired, UnknownHost
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_REMEDIES = (
    (AccessDenied, "Correct the connection's credentials or host key before you try again: sites ban repeated tries."),
    (CredentialExpired, "Renew it. Tasks wait for that, for up to the connection's outage_limit."),
    (UnknownHost, "Correct the connection's host."),
    (ClusterUnreachable, "Check the connection's host and port, any VPN or firewall, and whether the site is down."),
    (HpcError, "Correct the connection, under Admin > Connections."),
)


@dataclass(frozen=True)
class Finding:
    """One line of ``airflow hpc check``."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None

    @classmethod
    def of_error(cls, name: str, error: HpcError) -> Self:
        return cls(name, "failed", str(error), next(text for kind, text in _REMEDIES if isinstance(error, kind)))


@dataclass(frozen=True)
class Presence:
    """The live jobs that go by one of the scheduler's ids."""

    token: str
    #: None for a submission whose reply was lost, and which may exist or may yet arrive.
    native_id: str | None
    #: Jobs by live state.
    counts: Counter[str]
    note: str | None = None

    @classmethod
    def of_observations(cls, token: str, native_id: str | None, seen: Iterable[tuple[Observation, int]]) -> Self | None:
        """From each observation and the number of jobs that it stands for. None if all have ended."""
        counts: Counter[str] = Counter()
        note = None
        for observation, jobs in seen:
            if observation.state in LIVE_STATES:
                counts[observation.state] += jobs
                note = note or observation.note
        return cls(token, native_id, counts, note) if counts else None

    @classmethod
    def unconfirmed(cls, token: str, jobs: int) -> Self:
        return cls(token, None, Counter(unknown=jobs), "the reply to its submission has not been seen")
