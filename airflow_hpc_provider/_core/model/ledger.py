"""The ledger: all that must survive a crash for a stage to be taken up again.

It is stored before each submission and handed to the trigger, so it holds no secret and no script, and
it grows with submissions, not with jobs. Times are seconds since the epoch.

A field at its default is not stored, so changing a default changes the format. ``older_ledgers`` reads earlier ones.
"""

import functools
import secrets
import uuid
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.model.environments import Build
from airflow_hpc_provider._core.model.faults import UnknownFormat, require_format
from airflow_hpc_provider._core.model.graph import Graph
from airflow_hpc_provider._core.model.log_heads import LogHeads
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.older_ledgers import upgraded
from airflow_hpc_provider._core.model.outcomes import RETRIED_BY_DEFAULT
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Allocation, Noted, Submission

FORMAT = 4


def new_revision() -> str:
    return secrets.token_hex(4)


class Rules(BaseModel):
    """A validated policy, with ``max_memory`` in bytes and times in seconds."""

    max_concurrent: int | None = None
    retry_max: int = 0
    retry_on: tuple[str | int, ...] = RETRIED_BY_DEFAULT
    max_memory: int | None = None
    max_walltime: int | None = None
    timeout_sec: float | None = None
    stall_timeout: float | None = None
    max_core_hours: float | None = None
    poll_interval: float = 30
    min_success_ratio: float = 1.0
    fail_fast: bool = False
    cleanup: str = "never"
    continue_on: tuple[str | int, ...] = ()
    max_slices: int = 100
    warn_before: int | None = None
    pack: Request | None = None
    #: The options of ``pack`` have been left out, and are in the store under a key of their own.
    lacks_pack_options: bool = False
    max_allocations: int = 1
    idle_timeout: float = 60

    @property
    def codes(self) -> set[int]:
        """The exit codes that decide something."""
        return {each for each in (*self.retry_on, *self.continue_on) if isinstance(each, int)}


class Try(BaseModel):
    """One of Airflow's tries at the stage. Each has its own retries, deadline and waits."""

    number: int = 1
    #: Rises when the task is cleared.
    max_tries: int = 0
    deadline: float | None = None
    #: The seconds that its first worker took to reach the task.
    startup: float = 0
    #: True until the earlier tries' jobs are dealt with and this try's manifest is frozen.
    opening: bool = True
    #: The task was cleared since its jobs were submitted, so those that are live must go.
    cleared: bool = False
    #: Live jobs taken over from an earlier try.
    adopted: Slots = Field(default_factory=Slots)
    #: Jobs that are not to be submitted, or retried, any more.
    withdrawn: Slots = Field(default_factory=Slots)
    cancelled_at: float | None = None
    #: The whole stage was cancelled, so ``propose`` is not asked for more.
    closed: bool = False
    #: Set while the site caps our submissions: how many live jobs it has room for.
    submit_limit: int | None = None
    #: When to try whether that room has grown.
    probe_at: float = 0
    #: The worker has nothing to do before this time; ``backoff_count`` in a row have pushed it back.
    not_before: float = 0
    backoff_count: int = 0
    stalled_since: float | None = None
    unreadable_since: float | None = None
    worked_at: float = 0
    trigger_crashes: int = 0
    orders_done: int = 0
    #: The keys of the environments that the jobs wait for; and whether a look has found that a build has ended.
    building: list[str] = Field(default_factory=list)
    has_built: bool = False
    #: How many allocations in a row have finished no job; and when that was too many, the jobs' outcome and note.
    empty_allocations: int = 0
    gave_up: tuple[str, str] | None = None
    #: Jobs that ``max_core_hours`` has withdrawn; and while it keeps some back, the hours that the cheapest needs.
    over_budget: Slots = Field(default_factory=Slots)
    hours_awaited: float = 0
    #: For each node on which a job has failed, how many have completed there since.
    passed_on: dict[str, int] = Field(default_factory=dict)
    #: Lists of nodes to avoid with which the scheduler has refused a submission. None is tried again.
    unavoidable: list[tuple[str, ...]] = Field(default_factory=list)


class Search(BaseModel):
    """How far ``propose`` has come."""

    proposing: bool = False
    #: How many results it has answered; None before its first answer.
    answered: int | None = None
    stopped: bool = False
    #: The jobs that it has stopped, by pruning or by stopping the stage, and which so do not count.
    dropped: Slots = Field(default_factory=Slots)
    pruned: Slots = Field(default_factory=Slots)
    #: When it was last asked, the mark of the running jobs' reports then, and whether they have reported since.
    asked_at: float = 0
    reports_mark: int = 0
    has_reports: bool = False


class Ledger(Noted):
    stage_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    stage_name: str
    scheduler: str
    conn_id: str | None = None
    #: The task that owns the stage, if there is one.
    origin: dict[str, Any] = Field(default_factory=dict)
    rules: Rules = Field(default_factory=Rules)
    current: Try = Field(default_factory=Try)
    #: The stage was declared with ``job`` or ``command``, so its results are not keyed by name.
    single: bool = False

    #: Names the manifest; None until the scheduler has been prepared for one.
    revision: str | None = None
    #: The slots of that manifest.
    slots: Slots = Field(default_factory=Slots)
    next_slot: int = 0
    #: By the first rules, a job's digest left out its image and its inputs' empty folders.
    digest_rules: int = 1
    #: The jobs that come after another, by how many slots before theirs that one is. Like chains share an entry.
    after: dict[int, Slots] = Field(default_factory=dict)
    #: By a job's slot, the groups of parents that are not in ``after``, each with how many of it must complete.
    quorums: dict[int, list[tuple[Slots, int]]] = Field(default_factory=dict)
    logs: LogHeads = Field(default_factory=LogHeads)
    search: Search = Field(default_factory=Search)
    #: Somebody waits for each result. So it is read as its job ends, and stays final in the task's retries.
    gives_early: bool = False
    has_grown: bool = False
    #: For added jobs that name none.
    working_dir: str | None = None
    #: The most jobs that the scheduler takes in one submission.
    batch_limit: int = 1
    #: Why the scheduler will not change a throttle, so that the engine must keep jobs back instead.
    throttle_refusal: str | None = None
    submissions: list[Submission] = Field(default_factory=list)
    #: What the submissions cost that have been dropped from those.
    forgotten_core_hours: float = 0
    looked_at: float = 0
    gone_since: float | None = None
    #: The result has been stored, and what the cluster held may have been removed.
    archived: bool = False
    #: Its files were to be removed, but the result points to some of them.
    pinned: bool = False
    #: A later task takes files from it, which pins it too.
    is_taken: bool = False
    #: Its allocations share no folder with us, so each is given its jobs beforehand.
    preassigns: bool = False
    #: References to the jobs' secrets, and to those that templates have put in.
    secrets: list[str] = Field(default_factory=list)
    templated: list[str] = Field(default_factory=list)
    #: The tokens that may have a file of secrets on the cluster.
    secret_files: list[str] = Field(default_factory=list)
    #: Other runs of its task may take its results.
    shares_results: bool = False
    takes_from_any_task: bool = False
    #: The jobs that could have been reused and are not, by why.
    not_reused: dict[str, Slots] = Field(default_factory=dict)
    #: The jobs whose temporary outputs have yet to be removed.
    temporary: Slots = Field(default_factory=Slots)
    #: The jobs' environments, by key.
    builds: dict[str, Build] = Field(default_factory=dict)

    @property
    def has_unbuilt(self) -> bool:
        return not all(each.is_ready for each in self.builds.values())

    @property
    def hidden(self) -> list[str]:
        """What must be masked in the jobs' logs."""
        return self.secrets + self.templated

    @property
    def identity(self) -> dict[str, Any]:
        """Which stage and task it is, for whoever finds its files."""
        return self.model_dump(include={"stage_id", "stage_name", "scheduler", "conn_id"}) | self.origin

    @property
    def timeout(self) -> float | None:
        return self.rules.timeout_sec

    @property
    def is_spent(self) -> bool:
        """Nothing more will be submitted from the present manifest."""
        return self.current.opening or self.current.withdrawn >= self.slots

    @property
    def is_eager(self) -> bool:
        """Something is to be done as soon as any one job has ended."""
        return self.gives_early or bool(self.rules.continue_on)

    @property
    def awaited_events(self) -> dict[int, int]:
        """For an eager stage's allocations, by slot, how much of their events has been read. See ``for_scheduler``."""
        return {}

    @property
    def packs(self) -> bool:
        """It packs jobs, or an earlier try did."""
        return self.rules.pack is not None or any(sub.queue or sub.allocation for sub in self.submissions)

    @property
    def settled(self) -> Slots:
        return Slots.joined(self.logs.verdicts.values())

    @property
    def is_listed(self) -> bool:
        """Its jobs are few enough to be shown one by one."""
        return len(self.slots) <= sizes.MOST_LISTED

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.after)

    def link(self, parent: int, child: int) -> None:
        self.graph.add(parent, child)
        self.after.setdefault(child - parent, Slots()).add(child)

    def forget_jobs(self) -> None:
        """The next try then cancels those that are live, and reuses none."""
        self.revision, self.logs, self.search, self.gives_early = None, LogHeads(), Search(), False

    def unlink_all(self) -> None:
        self.after, self.quorums, self.graph = {}, {}, Graph({})

    def watched(self) -> Iterator[Submission]:
        """The submissions that the scheduler is known to have, and that have not wholly ended."""
        return (sub for sub in self.submissions if sub.native_id is not None and sub.is_live)

    def allocations(self) -> list[tuple[Submission, Allocation]]:
        return [(sub, sub.allocation) for sub in self.submissions if sub.allocation]

    def unconfirmed(self) -> list[Submission]:
        """The submissions that may or may not have reached the scheduler."""
        return [sub for sub in self.submissions if sub.native_id is None and sub.is_live]

    @property
    def secret_options(self) -> dict[str, Any]:
        """Those of ``rules.pack``, if a template may have put a secret in one."""
        return self.rules.pack.options if self.templated and self.rules.pack else {}

    def dump(self) -> dict[str, Any]:
        """It goes to places that users can read, so it has no ``secret_options``."""
        stored = {"version": FORMAT, **self.model_dump(mode="json", exclude_defaults=True)}
        if self.secret_options:
            del stored["rules"]["pack"]["options"]
            stored["rules"]["lacks_pack_options"] = True
        return stored

    @classmethod
    def load(cls, stored: object) -> Self:
        require_format("The stage's ledger", stored.get("version") if isinstance(stored, dict) else None, FORMAT)
        assert isinstance(stored, dict)
        try:
            return cls.model_validate(stored if stored["version"] == FORMAT else upgraded(stored))
        except (ValidationError, AttributeError, TypeError) as error:
            raise UnknownFormat(
                "The stage's ledger is damaged. No job was cancelled. Undo the edit; or cancel the jobs on "
                f"the cluster, delete the ledger and clear the task. {error}"
            ) from None
