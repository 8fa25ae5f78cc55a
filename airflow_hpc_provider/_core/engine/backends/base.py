"""How a try's jobs reach the scheduler: each as a job of the scheduler's, or packed into allocations."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from airflow_hpc_provider._core.engine.decide.planning import plan_ahead, shares
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress
from airflow_hpc_provider._core.model.answers import Answer, Full
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.staging.base import Workspace

Jobs = Mapping[int, FrozenJob]
#: What a dry run would send, each with the user's jobs that are in it.
Foreseen = list[tuple[Batch, Sequence[FrozenJob]]]


class Backend(ABC):
    """Lasts for one turn of a worker.

    A ledger may hold both kinds of submission, since a retry can change its policy. So ``polling`` and
    ``collecting`` go by each submission, and not by the backend.
    """

    def __init__(self, scheduler: Scheduler, ledger: Ledger) -> None:
        self.scheduler, self.ledger = scheduler, ledger
        #: The site has refused a submission in this turn, for having too many.
        self._found_full = False

    @property
    @abstractmethod
    def most_jobs(self) -> int: ...

    @property
    def default_image(self) -> str | None:
        return self.scheduler.default_image

    @abstractmethod
    def admit(self, job: FrozenJob) -> None:
        """As ``Scheduler.admit``."""

    def admit_together(self, jobs: Sequence[FrozenJob]) -> None:  # noqa: B027 - only packing limits their variety
        """Raise ``InvalidStage`` for what is wrong with no one job."""

    def needs_payloads(self, jobs: Sequence[FrozenJob]) -> bool:
        """Whether the job log must keep the commands: the scheduler does not, or relayed files define a job anew."""
        staging = self.scheduler.staging
        relays = not staging.shares_files and (self.ledger.rules.continue_on or any(j.definition.links for j in jobs))
        return bool(relays) or not staging.keeps_payloads

    @abstractmethod
    async def define(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob], *, is_first: bool) -> None:
        """Put the jobs where they can be started from."""

    @abstractmethod
    def offer(self, progress: SlotProgress) -> int:
        """How many of the due jobs to send next."""

    @abstractmethod
    def learn_room(self, refused: int, full: Full) -> str | None:
        """Note that the site had no room for so many jobs. Returns what follows from that, if it is news."""

    @abstractmethod
    async def submit(self, workspace: Workspace, jobs: Jobs, submissions: Sequence[Submission]) -> Mapping[str, Answer]:
        """Send the submissions of one round, as ``Scheduler.submit`` does."""

    @abstractmethod
    async def foresee(self, jobs: Jobs) -> Foreseen:
        """For a dry run, on a ledger that is never stored."""

    def add_round(self, progress: SlotProgress, jobs: Jobs, most: int, now: float) -> list[Submission]:
        """Add the next submissions to the ledger: of due jobs, or else of those that can wait in the queue."""
        ledger = self.ledger
        made = self._plan_due(progress, jobs, most, now)
        if not made and progress.waiting and not progress.due and (kinds := self._dependencies()):
            made = plan_ahead(ledger, progress, jobs, kinds, now)
        made = made or self._plan_more(now)
        ledger.submissions += made
        for submission, share in shares(ledger) if made and self.scheduler.throttles else ():
            if submission.native_id is None:
                submission.throttle = share
        return made

    @abstractmethod
    def _plan_due(self, progress: SlotProgress, jobs: Jobs, most: int, now: float) -> list[Submission]: ...

    @abstractmethod
    def _dependencies(self) -> Collection[str]:
        """The kinds of dependency by which jobs may wait in the queue. None with slices: each would cancel them."""

    def _plan_more(self, now: float) -> list[Submission]:
        """Submissions that hold no jobs of the user's, to be made once all those have been sent that can be."""
        return []


def store_tokens(workspace: Workspace, submissions: Sequence[Submission]) -> None:
    """Before they are sent, so that whoever takes the stage up can look for them."""
    workspace.save(*submissions)
