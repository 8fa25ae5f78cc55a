"""What a dry run gives back."""

from pydantic import BaseModel, Field


class PlannedSubmission(BaseModel):
    """One call to the scheduler that a stage would make."""

    #: Stands for the id that the scheduler would give it, in the commands of those that wait for it.
    id: str
    #: By name and in order, what each of its jobs runs: its command or script, or its function's name.
    jobs: dict[str, str] = Field(default_factory=dict)
    #: Shell text for the login node; or for a service, the request as JSON.
    command: str
    #: What the scheduler would start on a node.
    script: str | None = None
    #: Whether the scheduler's test mode would take it, and its words. None where there is no such mode.
    accepted: bool | None = None
    verdict: str | None = None
