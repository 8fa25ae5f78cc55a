"""What a stage gives back: these models in Python, their plain JSON in XCom."""

from typing import Any

from pydantic import BaseModel, Field


class JobStatus(BaseModel):
    """One job, as of its latest attempt."""

    job_id: str
    status: str
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None
    outputs: dict[str, Any] = Field(default_factory=dict)
    metrics: dict[str, Any] = Field(default_factory=dict)
    name: str | None = None
    objectives: Any = None
    native_id: str | None = None
    attempts: int = 0
    work_dir: str | None = None
    message: str | None = None
    reason: str | None = None
    stage_id: str | None = None
    #: The versions in its environment, by name, if it has ``requirements`` or ``conda``.
    packages: dict[str, str] | None = Field(default=None, exclude_if=lambda value: value is None)
    nodes: list[str] = Field(default_factory=list)
    #: Its earlier attempts and slices, oldest first.
    history: list[dict[str, Any]] = Field(default_factory=list)
    #: The ``location``, ``size`` and ``conn_id`` of each output.
    files: dict[str, dict[str, Any]] = Field(default_factory=dict)
    #: How it left them, by which a later task knows that it takes the same files. The entries are not public.
    originals: dict[str, dict[str, Any]] = Field(default_factory=dict, exclude_if=lambda value: not value)


class StageStatus(BaseModel):
    """How far a stage has come. ``completed_jobs`` counts the jobs that have ended, in whichever way."""

    stage_id: str
    status: str
    completed_jobs: int = 0
    total_jobs: int = 0
    progress: float | None = None
    counts: dict[str, int] = Field(default_factory=dict)
    #: Filled by the hook, and null in XCom.
    job_statuses: list[JobStatus] | None = None


class StageExecutionResult(BaseModel):
    """A stage that has ended. ``success`` means that every job completed, but for those that ``propose`` stopped."""

    stage_name: str
    success: bool
    error_message: str | None = None
    artifacts: dict[str, Any] = Field(default_factory=dict)
    #: Null for a stage of over 50,000 jobs, which alone has ``failures``, ``counts`` and ``conn_id``.
    job_statuses: list[JobStatus] | None = Field(default_factory=list)
    failures: list[JobStatus] | None = Field(default=None, exclude_if=lambda value: value is None)
    counts: dict[str, int] | None = Field(default=None, exclude_if=lambda value: value is None)
    conn_id: str | None = Field(default=None, exclude_if=lambda value: value is None)
    #: For ``iter_results``. There is none without a shared folder, or once ``cleanup`` has removed that.
    results_location: str | None = Field(default=None, exclude_if=lambda value: value is None)


class Progress(BaseModel):
    """What ``propose`` is told."""

    #: Every job that has its final verdict, in the order in which they got it.
    ended: list[JobStatus] = Field(default_factory=list)
    #: Those of them that came since the last call.
    fresh: list[JobStatus] = Field(default_factory=list)
    #: The names of all the others.
    live: list[str] = Field(default_factory=list)
    #: What the jobs that have written to ``$HPC_REPORTS`` have said, by name.
    reports: dict[str, list[Any]] = Field(default_factory=dict)
    #: Each job's ``params``, by name.
    params: dict[str, dict[str, Any]] = Field(default_factory=dict)
