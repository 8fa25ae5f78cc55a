"""What a stage's logs hold, besides its jobs."""

import functools
import json
from typing import Any

from pydantic import BaseModel, Field

from airflow_hpc_provider.models.results import JobStatus


class Result(BaseModel):
    """A job whose verdict is final. ``views/export.py`` relies on the order of the fields."""

    slot: int
    #: The job's, in its stage.
    index: int = -1
    pinned: bool = False
    gave_way: bool = False
    #: As in ``JobFiles``, with the objectives' under the empty key.
    origins: dict[str, dict[str, Any]] = Field(default_factory=dict)
    #: In a stage that has ``propose``. As text, so that nothing in them looks like a field of this.
    reports_json: str = "[]"
    status: JobStatus

    @functools.cached_property
    def reports(self) -> list[Any]:
        return list(json.loads(self.reports_json))


class Reusable(BaseModel):
    """A job that completed before a clear. With no result, its submission is still in the ledger."""

    digest: str
    slot: int
    result: Result | None = None
