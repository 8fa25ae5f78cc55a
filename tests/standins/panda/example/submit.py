"""Submits works through the real client. Run it in this folder: the client packs only the current one."""

import json
import sys
from pathlib import Path

from idds.iworkflow.work import Work
from idds.iworkflow.workflow import Workflow


def submit(name, works, username=None):
    workflow = Workflow(name=name, service="panda", local=True, source_dir=str(Path.cwd()))
    workflow.queue, workflow.cloud = "TEST_QUEUE", "TEST"
    try:
        workflow.prepare()
    finally:
        Path("/tmp", f"{name}.tar.gz").unlink(missing_ok=True)
    request_id = workflow.submit()
    workflow.username = username
    transform_ids = []
    for each in works:
        work = Work(
            func=f"payloads.py:payloads:{each['function']}",
            kwargs=each["params"],
            workflow_context=workflow._context,
            name=each["name"],
            job_key=each["name"],
            map_results=True,
        )
        work.core_count, work.total_memory = 2, 3000
        work.max_attempt = each.get("attempts", 1)
        transform_ids.append(work.submit())
    return {"request_id": request_id, "transform_ids": transform_ids}


if __name__ == "__main__":
    # The libraries log to standard output, so the answer is the last line.
    print(json.dumps(submit(**json.load(sys.stdin))))
