"""What Airflow gives an operator and a trigger, without an Airflow."""

import asyncio
import base64
import importlib
import json
import zlib
from datetime import UTC, datetime
from types import SimpleNamespace

POLICY = {"retry_max": 1, "poll_interval": 0.5}


class StateStore(dict):
    def set(self, key, value, retention=None):
        self[key] = json.loads(json.dumps(value))

    def delete(self, key):
        self.pop(key, None)

    def manifest(self):
        packed = self[f"hpc.jobs-{self['hpc.ledger']['logs']['jobs']['id']}-0"]["packed"]
        return json.loads(zlib.decompress(base64.b64decode(packed)))


def context(operator, store, try_number=1):
    task = {"dag_id": "stored", "run_id": "run", "task_id": operator.task_id, "map_index": -1, "dag_version_id": "1"}
    tries = {"try_number": try_number, "max_tries": 1, "start_date": datetime.now(UTC)}
    return {"ti": SimpleNamespace(task=operator, xcom_push=lambda *_: None, **task, **tries), "task_state_store": store}


def first_event(trigger):
    async def run():
        module, _, name = trigger["classpath"].rpartition(".")
        return (await anext(getattr(importlib.import_module(module), name)(**trigger["kwargs"]).run())).payload

    return asyncio.run(run())
