"""What is kept on a stage and on its submissions."""

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.model.references import Notes


class Workflow(BaseModel):
    name: str
    request: int | None = None


class GridNotes(Notes):
    uploaded_at: int = 0
    #: The URL of the one server that takes the stage's sandboxes. If empty, the connection's.
    cache: str = ""
    result_limit: int | None = None
    #: The try's. Its name is stored before it is sent.
    workflow: Workflow | None = None
    #: The requests that have not been closed.
    open: list[int] = Field(default_factory=list)


class WorkNotes(Notes):
    #: It runs on this machine, and not on the grid.
    local: bool = False
    #: Stored before its first work is sent.
    request: int | None = None
    #: Since when a work may be on its way with nobody waiting for the reply.
    doubted_at: float = 0
    #: The one that its jobs will fetch. A later try uploads another.
    sandbox: str = ""
    cache: str = ""
    #: In seconds, if that is the time limit that the wrapper keeps.
    walltime: int | None = None
