"""What ``airflow hpc`` asks of a scheduler: whether it works, and what of ours is on it."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from airflow_hpc_provider._core.model.faults import AccessDenied, StageGone, UnknownHost
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.staging.listing import StageFolder
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, OutcomeUnknown

if TYPE_CHECKING:
    from airflow_hpc_provider._core.schedulers.base import Scheduler

_REMEDIES = (
    (AccessDenied, "Correct the connection's credentials or host key before you try again: sites ban repeated tries."),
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


class Inspector:
    """Serves any scheduler through its protocol. It never submits or cancels."""

    def __init__(self, scheduler: "Scheduler", *, functions_only: bool = False) -> None:
        """``functions_only`` says that a command might not reach the cluster, and so would test nothing."""
        self._scheduler = scheduler
        self._functions_only = functions_only

    def test_job(self, word: str) -> dict[str, Any]:
        """A job whose objectives are ``word``, which is letters and digits."""
        if self._functions_only:
            return {"function": "builtins:str", "params": {"object": word}}
        return {"command": f'echo \'"{word}"\' > "$HPC_OBJECTIVES"'}

    async def diagnose(self) -> AsyncIterator[Finding]:
        """May stop at a failure that would only repeat itself."""
        try:
            yield Finding("login", "ok", await self._scheduler.identify())
        except HpcError as error:
            yield Finding.of_error("login", error)

    async def folders(self, ledgers: Sequence[Ledger]) -> list[StageFolder]:
        """What ``Scheduler.remove`` could remove: these ledgers' folders, and any others beside them."""
        return []

    def ledger_of(self, folder: StageFolder) -> Ledger | str:
        """Enough of a folder's ledger to cancel its jobs and remove it, or why it must be left alone."""
        return "no ledger names it"

    async def census(self, stages: Sequence[tuple[Ledger, Collection[str]]]) -> list[list[Presence] | HpcError]:
        """What is live, for each ledger and the further tokens that its folder holds."""
        copies = [ledger.model_copy(deep=True) for ledger, _ in stages]
        found: list[list[Presence] | HpcError] = [await self._identify(ledger) for ledger in copies]
        asked = [at for at, ledger in enumerate(copies) if any(ledger.watched())]
        for submission in (sub for ledger in copies if "folder" in ledger.handle for sub in ledger.watched()):
            # Of jobs so marked, a poll tells even if their folder has gone. Only ``cancel`` acts on the mark.
            submission.cancelling |= submission.live
        looks = await self._scheduler.poll([copies[at] for at in asked]) if asked else []
        for at, look in zip(asked, looks, strict=True):
            if isinstance(look, HpcError):
                found[at] = found[at] if isinstance(look, StageGone) else look
            elif isinstance(presences := found[at], list):
                for sub in copies[at].watched():
                    seen = ((look.get(slot, Observation("unknown")), 1) for slot in sub.live)
                    if presence := Presence.of_observations(sub.token, sub.native_id, seen):
                        presences.append(presence)
        return found

    async def _identify(self, ledger: Ledger) -> list[Presence]:
        """Fills in the ids of submissions whose reply was lost, and returns those that stay in doubt."""
        doubtful = []
        for submission in ledger.unconfirmed():
            try:
                submission.native_id = await self._scheduler.find(ledger, submission, abandon=False)
            except OutcomeUnknown:
                doubtful.append(Presence.unconfirmed(submission.token, len(submission.live)))
        return doubtful
