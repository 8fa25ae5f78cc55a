"""Finds any job that the platform shows to the user, in one call of the bridge."""

import re
from collections.abc import Sequence

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.schedulers.clusterx.polling import observation_of
from airflow_hpc_provider._core.schedulers.lookup import Lookup


class ClusterxLookup(Lookup):
    examples = "the job_id that clusterx lists"

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def takes(self, native_id: str) -> bool:
        return bool(re.fullmatch(r"\w[\w.-]*", native_id, re.ASCII))

    async def look(self, native_ids: Sequence[str]) -> dict[str, list[Observation]]:
        answer = await self._bridge.call("poll", ids=list(native_ids), twins=[], marks={})
        return {native_id: [observation_of(job)] if job else [] for native_id, job in answer["jobs"].items()}
