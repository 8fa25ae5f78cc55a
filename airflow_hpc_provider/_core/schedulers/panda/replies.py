"""What we read in the replies of iDDS and PanDA. Plain JSON: iDDS's own decoder instantiates what a reply names."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import AliasPath, BaseModel, Field

_MARK = re.compile(r"\.hpc-([0-9a-f]{16})-(\d+)$")

#: A submission's token, and an element of it.
Key = tuple[str, int]


def mark(token: str, element: int) -> str:
    """How a work's name ends."""
    return f"hpc-{token}-{element}"


class Work(BaseModel):
    """A row of ``get_requests``. A request with no works has one, with neither name nor id."""

    name: str | None = Field(validation_alias="transform_name")
    id: int | None = Field(validation_alias="transform_id")
    task: int | None = Field(None, validation_alias="transform_workload_id")
    status: str = Field("", validation_alias=AliasPath("transform_status", "attributes", "_name_"))


class JobRecord(BaseModel):
    """PanDA's account of a job."""

    task: int = Field(validation_alias="jediTaskID")
    status: str | None = Field(None, validation_alias="jobStatus")
    exit_code: int | str | None = Field(None, validation_alias="transExitCode")
    pilot_code: int | str | None = Field(None, validation_alias="pilotErrorCode")
    pilot_said: str | None = Field(None, validation_alias="pilotErrorDiag")
    #: Where no pilot reported: it fell silent, Harvester lost its worker, or the server gave the job up.
    dispatcher_said: str | None = Field(None, validation_alias="jobDispatcherErrorDiag")
    supervisor_said: str | None = Field(None, validation_alias="supErrorDiag")
    server_said: str | None = Field(None, validation_alias="taskBufferErrorDiag")
    #: Its log dataset could not be stored.
    storage_said: str | None = Field(None, validation_alias="ddmErrorDiag")


class Works:
    """One request's works. Of those that share a name, the first is the job and the others are ``twins``."""

    def __init__(self, rows: Iterable[Work]) -> None:
        self.owners: dict[Key, Work] = {}
        self.twins: list[Work] = []
        for work in sorted(rows, key=lambda row: row.id or 0):
            if found := _MARK.search(work.name or ""):
                owner = self.owners.setdefault((found[1], int(found[2])), work)
                if owner is not work:
                    self.twins.append(work)


@dataclass(slots=True)
class Message:
    """What a work's job has published. Each begins with a self-test, so any message shows that it has started."""

    #: The first line of its exit record.
    verdict: str | None = None
    #: Packed, by path in the stage folder.
    files: dict[str, str] = field(default_factory=dict)
    #: Why our function on the node gave no result.
    error: str | None = None


def messages_by_work(rows: Iterable[Any]) -> dict[int, Message]:
    """By transform id. Other kinds of message share the table, and one job's rubbish must not hide the rest."""
    messages: dict[int, Message] = {}
    for row in rows:
        match row:
            case {"body": {"transform_id": int(work), "ret": [ok, value, error, *_]} as body}:
                message = messages.setdefault(work, Message())
                if not _MARK.search(str(body.get("key"))):
                    continue
                if not ok:
                    message.error = str(error)
                elif not _take_result(message, value):
                    message.error = "its result cannot be read by this release of airflow-hpc-provider"
    return messages


def _take_result(message: Message, value: Any) -> bool:
    try:
        result = json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return False
    match result:
        case {"format": 1, "verdict": str(verdict), "files": dict(files)}:
            message.verdict, message.files = verdict, files
            return True
    return False
