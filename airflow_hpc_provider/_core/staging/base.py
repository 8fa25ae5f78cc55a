"""How a job's files get to its node and its results come back. Each scheduler names one way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.staging.listing import StageFolder
from airflow_hpc_provider._core.staging.reading import RemoteInput
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage


@dataclass(frozen=True)
class Workspace:
    """A stage, as the worker that submits for it holds it."""

    stage: StageRef
    storage: Storage
    #: Makes all notes survive a crash. Its arguments are the submissions that are about to go out.
    save: Callable[..., None]
    #: For what is collected, if the stage has secrets.
    mask: Mask | None = None


class Staging(ABC):
    """Any method may raise ``ClusterUnreachable``, and must be safe to call again afterwards."""

    #: The cluster has the payloads once a stage is prepared, so Airflow's copy of the manifest can do without them.
    keeps_payloads = False
    #: Jobs see each other's folders. Otherwise their files travel through the worker.
    shares_files = False
    #: Where a worker keeps such files.
    results_dir = "~/.airflow-hpc/results"

    def complete(self, spec: JobSpec) -> JobSpec:
        """A job's declaration, with the files that the scheduler's own options imply."""
        return spec

    async def read_scripts(self, patterns: Sequence[str]) -> Mapping[str, Mapping[str, bytes]]:
        """For each ``remote_script`` path or glob, the matching files by absolute path."""
        raise InvalidStage("This scheduler has no files of its own to run. Use script instead of remote_script.")

    async def find_inputs(self, paths: Sequence[str], listed: Container[str]) -> Mapping[str, RemoteInput]:
        """Asked only if it ``shares_files``. Those that are ``listed`` come with their members."""
        raise NotImplementedError

    async def preview(
        self, stage: StageRef, attempts: Sequence[Attempt], mask: Mask | None = None
    ) -> Mapping[int, JobFiles]:
        """As ``collect``, for jobs without outputs and a caller that may store nothing. Empty if that cannot be."""
        return {}

    async def read_records(self, stage: StageRef, attempts: Sequence[Attempt]) -> Mapping[tuple[str, int], Record]:
        """By token and element, for attempts that later ones have replaced. Those that are cheap to get."""
        return {}

    async def read_logs(self, requests: Sequence[tuple[StageRef, LogRequest]]) -> Sequence[LogPiece | None]:
        """What running jobs have printed since the last time; None where there is nothing new to be had."""
        return [None] * len(requests)

    async def hints_at_ending(self, stages: Sequence[StageRef]) -> bool:
        """Whether a submission seems to have ended, if its files tell. May wait some seconds for that."""
        return False

    @abstractmethod
    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        """What these attempts left, by slot. They may be any of a stage's, whether or not it has ended."""

    async def folders(self, stages: Sequence[StageRef]) -> list[StageFolder]:
        """What ``remove`` could remove: these stages' folders, and any others beside them."""
        return []

    async def remove(self, stage: StageRef) -> None:  # noqa: B027 - a service may keep nothing of ours
        """Delete what we made for a stage that has ended, and nothing else."""
