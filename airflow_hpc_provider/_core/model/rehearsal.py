"""What a scheduler shows of a submission that it does not make."""

import json
from typing import NamedTuple, Self


class Rehearsal(NamedTuple):
    """``PlannedSubmission`` describes the fields."""

    command: str
    script: str | None = None
    accepted: bool | None = None
    verdict: str | None = None

    @classmethod
    def of_request(cls, request: object, script: str | None = None) -> Self:
        return cls(json.dumps(request, indent=2, ensure_ascii=False), script)
