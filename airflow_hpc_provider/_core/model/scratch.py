"""Jobs that work on their node's own disk."""

from pydantic import BaseModel

#: Stands for the folder that the site gives each job.
AUTO = "auto"


class ScratchPlan(BaseModel):
    """For a submission whose jobs do."""

    #: In seconds, or 0 if it is not known.
    walltime: int = 0
    #: So long before that, they are stopped.
    margin: int = 0
    #: A slice or a retry may follow, for which the whole folder comes back.
    may_repeat: bool = False


def margin_for(walltime: int | None) -> int:
    """A tenth, from 30 seconds to 15 minutes; but no more than half."""
    return min(max(walltime // 10, 30), 900, walltime // 2) if walltime else 0
