"""Asks a scheduler about jobs by their ids alone, whoever submitted them. It changes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.model.observations import Observation


class Lookup(ABC):
    #: Some ids that it takes, for a message.
    examples: str

    @abstractmethod
    def takes(self, native_id: str) -> bool:
        """Whether this could be an id at all."""

    @abstractmethod
    async def look(self, native_ids: Sequence[str]) -> Mapping[str, Sequence[Observation]]:
        """Each job's parts: one, unless it is an array, and none if the scheduler does not know it.

        A job that is left out could not be asked about this time.
        """
