"""Finds a PanDA task by its number, or one of our own works by the id in its result."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.lookup import Lookup
from airflow_hpc_provider._core.schedulers.panda.polling import check_tasks
from airflow_hpc_provider._core.schedulers.panda.replies import Key
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.states import Facts, observe

_ID = re.compile(r"([1-9][0-9]*)(?:/hpc-([0-9a-f]{16})-([0-9]+))?")
_TASKS = {
    "done": Observation(COMPLETED),
    "finished": Observation("exit_code", note="has finished, but some of its jobs failed"),
    "failed": Observation("exit_code", note="has failed"),
    "broken": Observation("exit_code", note="is broken"),
    "aborted": Observation("cancelled"),
    "running": Observation("running"),
}


class PandaLookup(Lookup):
    examples = "4242 for a PanDA task, or a result's native_id, such as 17/hpc-0123456789abcdef-1"

    def __init__(self, server: Server) -> None:
        self._server = server

    def takes(self, native_id: str) -> bool:
        return bool(_ID.fullmatch(native_id))

    async def look(self, native_ids: Sequence[str]) -> dict[str, list[Observation]]:
        tasks, requests = [], defaultdict[int, dict[str, Key]](dict)
        for match in filter(None, map(_ID.fullmatch, native_ids)):
            if match[2]:
                requests[int(match[1])][match[0]] = match[2], int(match[3])
            else:
                tasks.append(match[0])
        statuses = await asyncio.gather(*(self._server.task_status(int(task)) for task in tasks))
        found = {
            task: [_TASKS.get(status, Observation("queued", note=status))] if status else []
            for task, status in zip(tasks, statuses, strict=True)
        }
        for request, keys in requests.items():
            found |= await self._works(request, keys)
        return found

    async def _works(self, request: int, keys: dict[str, Key]) -> dict[str, list[Observation]]:
        owners = (await self._server.works(request)).owners
        cases = {native_id: Facts(owners[key]) for native_id, key in keys.items() if key in owners}
        sent = [each for each in cases.values() if each.work.task]
        await check_tasks(self._server, sent)
        messages = await self._server.messages(request, [each.work for each in sent])
        for each in sent:
            each.message = messages.get(each.work.id or 0)
        seen = {native_id: observe(each, cancelling=False) for native_id, each in cases.items()}
        return {each: [seen[each]] if each in seen and not seen[each].provisional else [] for each in keys}
