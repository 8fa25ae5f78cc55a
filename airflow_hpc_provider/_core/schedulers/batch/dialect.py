"""What sets one command-line scheduler apart: tables, and pure functions that build commands and read replies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings
from airflow_hpc_provider._core.schedulers.batch.site import SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.refusals import RefusalTable
from airflow_hpc_provider._core.transports.shell import quote_path
from airflow_hpc_provider.exceptions import InvalidStage


class Dialect(ABC):
    """Commands are bash, in ASCII, with every value that is not ours passed through ``transports.shell``."""

    title: ClassVar[str]
    #: The programs that it runs, for which a connection may name other paths.
    programs: ClassVar[tuple[str, ...]]
    #: Finds the id, as group 1, in a submit command's output. Read by bash, so an extended regular expression.
    accepted: ClassVar[str]
    #: Shell words that give, on the node: the submission's id, the element (from 1), the times that the job has
    #: been restarted and, for a script's own array, this part's index and the number of parts.
    array_identity: ClassVar[str]
    lone_identity: ClassVar[str]
    #: What a failed submit command means. An error that is not in the table is unclear.
    refusals: RefusalTable
    #: By regular expression, the reasons that the scheduler writes at the end of a job's output.
    logged: ClassVar[Mapping[str, str]] = {}
    element_id: ClassVar[str] = "{id}_{element}"
    array_limit: ClassVar[str] = "limit on arrays"
    #: ``arrays`` gives the site's own limit, and no guess.
    knows_array_limit: ClassVar[bool] = True
    #: Files of ``remote`` that its commands need, beside the wrapper.
    tools: ClassVar[tuple[str, ...]] = ()
    #: What a submission can wait for: a ``job`` that is no array, one ``element`` of an array, and ``each`` element's
    #: own in other arrays, and a whole ``array`` by its id. It may wait for their success or only for their end, since
    #: the wrapper checks.
    dependencies: ClassVar[tuple[Literal["job", "element", "each", "array"], ...]] = ()
    #: As in ``Scheduler``.
    on_each_node: ClassVar[str | None] = None
    launcher: ClassVar[str | None] = None
    #: Only the host that took a job can see it.
    bound_to_host: ClassVar[bool] = False
    #: After so many unclear errors with no job to show for them, a submission counts as refused.
    submit_tries: int | None = None
    #: It obeys ``SubmissionRef.avoid``, in a way that cannot keep a job from ever starting.
    avoids_nodes = False
    #: It obeys ``Launch.test``.
    has_test_mode = False

    def __init__(self, endpoint: Endpoint) -> None:
        self._paths = endpoint.settings(BatchSettings).commands
        if unknown := set(self._paths) - set(self.programs):
            raise InvalidStage(
                f"The commands of connection {endpoint.conn_id!r} name {min(unknown)!r}, which is not run for "
                f"{self.title}. Choose from: {', '.join(self.programs)}."
            )
        self.site = SiteQuestions()

    def program(self, name: str) -> str:
        return quote_path(self._paths.get(name, name))

    @abstractmethod
    def admit(self, job: FrozenJob) -> None:
        """As ``Scheduler.admit``. Setting ``job.header`` makes the job go out as a user's script."""

    @abstractmethod
    def version(self) -> str:
        """Prints the scheduler's version on its first line, and fails if the scheduler does not answer."""

    @abstractmethod
    def submit(self, launch: Launch) -> Submit:
        """Unless it is a user's script, the job's own output goes to ``<ticket.folder>/<element>.log``."""

    @abstractmethod
    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        """One query for at least these submissions, all on one cluster, also those whose id is not known yet.

        Raise ``ClusterUnreachable``, or ``UnreadableReply``, unless the reply is beyond doubt a whole listing.
        """

    @abstractmethod
    def cancel(self, targets: Sequence[Target]) -> str: ...

    # The rest is optional.

    def may_wait(self, job: FrozenJob, throttle: int | None) -> bool:
        """False keeps a job back until its parents have completed, as when our dependencies would replace its own."""
        return True

    def arrays(self) -> Query[int]:
        """The most elements in one array. Asked once a try."""
        return Query(":", lambda _: 1)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None] | None:
        """Jobs that have left the queue, and what they used. It reads as None if the site keeps no history."""
        return None

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None] | None:
        """For sensors: these jobs, whoever owns them, in the queue or else in the history. None if there is none."""
        raise InvalidStage(f"{self.title} cannot be asked about a job by its id.")

    def split_id(self, text: str) -> tuple[str, int | None] | None:
        """What a user calls a job, as the ``id`` of its rows and one of their ``elements``. None if it is no id."""
        element = re.escape(self.element_id.format(id="", element="N")).replace("N", "([0-9]+)")
        match = re.fullmatch(f"([1-9][0-9]*)(?:{element})?", text)
        # A number that the scheduler cannot read would spoil the query for all who share it.
        return (match[1], int(match[2]) if match[2] else None) if match and int(match[1]) < 2**31 else None

    def stop_avoiding(self, ticket: Ticket) -> str:
        """For a row that ``lacks_nodes``: lifts our exclusion, and keeps the user's own. Fails if it is refused."""
        raise NotImplementedError

    def throttle(self, ticket: Ticket, throttle: int | None) -> str:
        """Changes how many of an array's elements may run, from what it has. 0 holds the submission."""
        raise NotImplementedError
