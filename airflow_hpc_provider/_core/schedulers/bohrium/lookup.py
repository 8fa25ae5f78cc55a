"""Finds any of the user's jobs. Bohrium lists only by group, so each takes a call."""

import re
from collections.abc import Sequence

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.bohrium import states
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, together
from airflow_hpc_provider._core.schedulers.lookup import Lookup
from airflow_hpc_provider.exceptions import HpcError

_ENDINGS = {states.FINISHED: COMPLETED, states.STOPPED: "cancelled"}


class BohriumLookup(Lookup):
    examples = "4242"

    def __init__(self, api: Api, width: int) -> None:
        self._api, self._width = api, width

    def takes(self, native_id: str) -> bool:
        return bool(re.fullmatch(r"[0-9][A-Za-z0-9-]*|[A-Za-z0-9-]{16,}", native_id))

    async def look(self, native_ids: Sequence[str]) -> dict[str, list[Observation]]:
        answers = await together(map(self._one, native_ids), self._width)
        found = {job: seen for job, seen in zip(native_ids, answers, strict=False) if isinstance(seen, list)}
        for error in answers:
            if isinstance(error, AccessDenied) or (isinstance(error, HpcError) and not found):
                raise error
        return found

    async def _one(self, native_id: str) -> list[Observation]:
        if (detail := await self._api.detail(native_id)) is None:
            return []
        ending = _ENDINGS.get(states.status_of(detail) or 0, "exit_code")
        return [states.while_live(detail) or Observation(ending, code=states.exit_code(detail))]
