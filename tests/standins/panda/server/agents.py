"""Stands in for iDDS's agents and PanDA's task engine: turns stored works into jobs, and reports back."""

import itertools
import os
import threading
import traceback
from datetime import UTC, datetime
from pathlib import PurePosixPath

from idds.agents.carrier.plugins.base import BaseSubmitter
from idds.common.constants import CommandType, RequestStatus, TransformStatus
from idds.common.utils import json_dumps
from idds.core.requests import get_request, update_request
from idds.core.transforms import get_transform, update_transform

from .idds_rest import sql

TASK_STATUS = {"Finished": "done", "Failed": "failed", "Cancelled": "aborted"}
COMMANDS = {CommandType.AbortRequest.value: "abort", CommandType.CloseRequest.value: "close"}


class Task:
    """One work, and the PanDA task that it becomes."""

    def __init__(self, row, user):
        self.work = row["transform_metadata"]["work"]
        self.transform_id = self.work.transform_id = row["transform_id"]
        self.request_id, self.name, self.user = row["request_id"], row["name"], user
        self.status, self.task_status, self.workload_id = "New", None, None
        self.parameters, self.command_line = {}, None
        self.jobs = []
        self.live = True
        self.running = None
        # Once set, the task ends with this status as soon as its job is gone.
        self.verdict = None

    @property
    def owner(self):
        """iDDS submits with a production role, so PanDA takes its word for whose task it is."""
        return self.parameters.get("userName")

    def describe(self):
        work = self.work
        plain = ("name", "user", "request_id", "transform_id", "workload_id", "status", "task_status", "live")
        return {field: getattr(self, field) for field in plain} | {
            "internal_id": work.internal_id,
            "job_key": work.job_key,
            "cores": work.core_count,
            "memory": work.total_memory,
            "walltime": work.max_walltime,
            "max_attempt": work.max_attempt,
            "sandbox": PurePosixPath(work._context._workflow_context.remote_source_file or "").name,
            # What the real agents would send to PanDA: site, cloud, coreCount, ramCount, log and so on.
            "task_parameters": self.parameters,
            "command_line": self.command_line,
            # The command line carries this in base64, where a search for a secret would miss it.
            "context": json_dumps(work._context),
            "jobs": [dict(job) for job in self.jobs],
        }


class Agents:
    def __init__(self, settings, node):
        self._settings, self._node = settings, node
        self.lock = threading.Condition()
        self._due = threading.Event()
        self.wake = self._due.set
        self._requests, self._tasks, self._by_workload, self._jobs, self._forced = {}, [], {}, {}, []
        self.unknown_statuses = {}
        self._seen = {"requests": 0, "transforms": 0, "commands": 0}
        # Far from each other and from iDDS's ids, so that taking one for another is noticed.
        self._workload_ids, self._job_ids = itertools.count(700_001), itertools.count(90_000_001)
        threading.Thread(target=self._loop, daemon=True).start()

    def requests(self):
        with self.lock:
            self._step()
            return list(self._requests.values())

    def works(self):
        with self.lock:
            self._step()
            return [task.describe() for task in self._tasks]

    def task(self, workload_id):
        return None if self._settings.hold == "jedi" else self._by_workload.get(workload_id)

    def job_record(self, job_id):
        job = self._jobs.get(job_id)
        return job and {field: value for field, value in job.items() if field != "log"}

    def kill(self, task):
        with self.lock:
            if task.task_status == "paused":
                task.task_status = "aborted"
            self._stop(task, self._settings.aborted_status, "aborted")

    def force(self, status, name, run):
        with self.lock:
            self._forced.insert(0, (name, status, run))
            self._step()

    def clear(self):
        with self.lock:
            self._step()
            for task in self._tasks:
                self._stop(task, "Cancelled", "aborted")
            self.lock.wait_for(lambda: not any(task.running for task in self._tasks))
            self._tasks, self._requests, self._forced = [], {}, []

    def _loop(self):
        while self._due.wait():
            self._due.clear()
            try:
                with self.lock:
                    self._step()
            except Exception:
                # A grid that had quietly stopped would show only as tests that time out.
                traceback.print_exc()
                os._exit(1)

    def _new_rows(self, table, key, columns=""):
        rows = sql(f"select {key}{columns} from {table} where {key} > :seen order by 1", seen=self._seen[table])
        if rows:
            self._seen[table] = rows[-1][0]
        return rows

    def _step(self):
        # Read in this order, a command finds every work stored before it, and a work finds its request.
        commands = self._new_rows("commands", "cmd_id", ", request_id, cmd_type")
        transforms = self._new_rows("transforms", "transform_id")
        for [request_id] in self._new_rows("requests", "request_id"):
            self._admit(get_request(request_id=request_id))
        for [transform_id] in transforms:
            row = get_transform(transform_id=transform_id)
            [[user]] = sql("select username from requests where request_id = :id", id=row["request_id"])
            self._tasks.append(task := Task(row, user))
            # A test has put a work that had ended back into the database.
            if row["workload_id"]:
                task.workload_id = row["workload_id"]
                self._by_workload[task.workload_id] = task
                self._end(task, row["status"].name)
        for _, request_id, kind in commands:
            if request_id in self._requests and kind in COMMANDS:
                self._requests[request_id]["commands"].append(COMMANDS[kind])
                self._abort(request_id)

        free = self._settings.slots - sum(task.running is not None for task in self._tasks)
        for task in self._tasks:
            if task.live and task.workload_id is None and self._settings.hold != "idds":
                self._register(task)
            if task.live and (status := self._forced_status(task, run=False)):
                self._stop(task, status)
            if task.live and task.workload_id and not task.running and not self._settings.hold and free > 0:
                self._start(task)
                free -= 1

    def _admit(self, row):
        workflow = row["request_metadata"]["workflow"]
        options = (
            "cloud",
            "queue",
            "site",
            "vo",
            "working_group",
            "core_count",
            "total_memory",
            "max_walltime",
        )
        self._requests[row["request_id"]] = {
            "request_id": row["request_id"],
            "name": row["name"],
            "user": row["username"],
            "commands": [],
        } | {option: getattr(workflow, option) for option in options}
        update_request(row["request_id"], {"status": RequestStatus.Transforming})

    def _abort(self, request_id):
        """Closing a request aborts its unfinished works too."""
        for task in self._tasks:
            if task.request_id != request_id or not task.live:
                continue
            if task.workload_id is None:
                self._end(task, "Failed", errors={"submit_err": "no attached processings"})
            elif self._settings.abort_kills:
                update_transform(task.transform_id, {"substatus": TransformStatus.ToCancel})
                self.kill(task)
        update_request(request_id, {"substatus": RequestStatus.ToClose})

    def _register(self, task):
        try:
            task.parameters = BaseSubmitter().get_task_params(task.work)
        except Exception as error:
            self._end(task, "Failed", errors={"submit_err": {"msg": str(error)}})
            return
        # PanDA would put the job's input files here, and a plain work has none.
        task.command_line = task.parameters["jobParameters"][0]["value"].replace("${IN/T}", "")
        task.status, task.task_status = "Transforming", "pending"
        task.workload_id = next(each for each in self._workload_ids if each not in self._by_workload)
        self._by_workload[task.workload_id] = task
        update_transform(task.transform_id, {"status": TransformStatus.Transforming, "workload_id": task.workload_id})

    def _forced_status(self, task, run):
        rule = next((rule for rule in self._forced if rule[0] in task.name), None)
        return rule[1] if rule and rule[2] == run else None

    def _start(self, task):
        job_id = next(self._job_ids)
        # The task's maxWalltime, in hours, serves only to split its inputs: nothing ends a job at that time.
        task.running = self._node.run(job_id, task.command_line)
        task.task_status = "running"
        self._jobs[job_id] = job = {
            "PandaID": job_id,
            "jediTaskID": task.workload_id,
            "attemptNr": len(task.jobs) + 1,
            "jobStatus": "running",
            "startTime": _now(),
            "endTime": None,
            "transExitCode": None,
            "pilotErrorCode": 0,
            "pilotErrorDiag": None,
            "log": str(task.running.log),
        }
        task.jobs.append(job)
        threading.Thread(target=self._follow, args=[task, job], daemon=True).start()

    def _follow(self, task, job):
        code = task.running.wait()
        with self.lock:
            task.running = None
            job.update(endTime=_now(), transExitCode=str(code), jobStatus="finished")
            if code:
                job["jobStatus"] = "failed"
            if task.verdict:
                job["jobStatus"] = "cancelled"
                self._end(task, *task.verdict)
            elif job["jobStatus"] == "finished":
                self._end(task, self._forced_status(task, run=True) or "Finished")
            elif len(task.jobs) >= task.parameters["maxAttempt"]:
                self._end(task, self._forced_status(task, run=True) or "Failed")
            self.lock.notify_all()
        self.wake()

    def _stop(self, task, status, task_status=None):
        if not task.live or task.verdict:
            return
        task.verdict = (status, task_status)
        if task.running:
            task.task_status = "aborting"
            task.running.kill()
        else:
            self._end(task, status, task_status)

    def _end(self, task, status, task_status=None, **columns):
        task.live, task.status = False, status
        if task.workload_id:
            statuses = TASK_STATUS | {"SubFinished": self._settings.subfinished_task}
            task.task_status = task_status or statuses.get(status, "pending")
            # JEDI comes back to a task whose job it has cancelled after five minutes, which no test waits for.
            if task.task_status == "aborted" and task.jobs and task.jobs[-1]["jobStatus"] == "cancelled":
                task.task_status = "aborting"
        if status == "Missing":
            sql(
                "update transforms set request_id = -request_id where transform_id = :id",
                id=task.transform_id,
            )
        elif status in TransformStatus.__members__:
            update_transform(task.transform_id, {"status": TransformStatus[status], **columns})
        else:
            self.unknown_statuses[task.transform_id] = status


def _now():
    return {"__datetime__": datetime.now(UTC).replace(tzinfo=None).isoformat(timespec="seconds")}
