"""The back ends' client side. The platform itself is in the test process."""

import contextlib
import enum
import io
import json
import logging
import os
import re
import shlex
import socket
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

from pydantic import BaseModel, field_validator, model_validator

from clusterx.config import _PLATFORM, _SECTION
from clusterx.launcher.base import JobSchema, JobStatus

_log = logging.getLogger("clusterx")

Partition = enum.StrEnum("Partition", "main_pool spare_pool")


class Params(BaseModel):
    job_name: str = "clustex"
    cmd: str = ""
    partition: Partition = Partition[_SECTION["partition"]]
    num_nodes: int = 1
    tasks_per_node: int = 1
    gpus_per_task: int = 0
    cpus_per_task: int = 4
    memory_per_task: int = 10
    priority: int = 1
    no_env: bool = False
    retry: bool = False
    preemptible: bool | None = None
    include: str | None = None
    exclude: str | None = None
    group: str | None = None
    image: str | None = _SECTION["image"]
    tmpdir: str = _SECTION["tmpdir"]
    if _PLATFORM["later_build"]:
        image_pull_policy: str = "IfNotPresent"

    @field_validator("partition", mode="before")
    @classmethod
    def _underscores(cls, value):
        return value.replace("-", "_")


class AliyunParams(Params):
    data_sources: str | None = None
    shared_memory: int | None = None
    priority_preemptible: bool | None = None

    @model_validator(mode="after")
    def _size_by_gpus(self):
        for field, each in (("cpus_per_task", 12), ("memory_per_task", 150)):
            if "gpus_per_task" in self.model_fields_set and field not in self.model_fields_set:
                setattr(self, field, each * self.gpus_per_task)
        return self


class VolcParams(Params):
    cpus_per_task: int = 0
    memory_per_task: int = 0
    priority: int = 2


def _ask(call, **arguments):
    _log.info("Calling %s, attempt 1 of 1", call)
    if any(os.environ.get(n) for p in ("http", "https", "all") for n in (f"{p}_proxy", f"{p.upper()}_PROXY")):
        raise RuntimeError("ProxyError: cannot connect to proxy")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_PLATFORM["endpoint"])
        connection.sendall(json.dumps({"call": call, **arguments}).encode() + b"\n")
        reply = json.load(connection.makefile("rb"))
    if reply["noise"]:
        # Below sys.stdout, as a vendor's native library or subprocess would write.
        os.write(1, b'{"job_id": "dlc999", "status": "Succeeded"}\nUpgrade to 2.1 \xff')
        os.write(2, b"DeprecationWarning: 42\n")
    if reply["hang"]:
        # Long enough for any test, short enough that an abandoned caller goes away.
        threading.Event().wait(600)
        raise RuntimeError("Read timed out. (read timeout=600)")
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["value"]


def _states(**words):
    return {word: JobStatus[member] for member, text in words.items() for word in text.split()}


class _Cluster:
    _listed = 20

    def run(self, params):
        for name in ("include", "exclude", "group"):
            if getattr(params, name):
                _log.warning("%s is not supported and is ignored", name)
        lines = []
        if not params.no_env:
            lines = [f"export {k}={shlex.quote(v)}" for k, v in os.environ.items() if k.isidentifier()]
            lines.append(f"cd {shlex.quote(str(Path.cwd()))}")
        script = Path(params.tmpdir) / f"{uuid.uuid4().hex}.sh"
        script.write_text("\n".join([*lines, params.cmd, ""]))
        job_id = self._create(params=params.model_dump(), script=str(script))
        _log.info("Created job %s", job_id)
        return self._schema(_ask("get", job_id=job_id, read_back=True))

    def _create(self, **arguments):
        return _ask("create", **arguments)

    def get_job_info(self, job_id, verbose=False):
        return self._schema(_ask("get", job_id=job_id))

    def list_jobs(
        self,
        *,
        group=None,
        user=None,
        partition=None,
        status=None,
        regex=None,
        num=None,
        out=None,
        verbose=False,
    ):
        records = self._records(num or self._listed, partition)
        if out:
            Path(out).write_text(json.dumps(records))
        return [
            job
            for job in map(self._schema, records)
            if user in (None, job.user)
            and partition in (None, job.partition)
            and status in (None, job.status)
            and re.search(regex or "", job.job_name)
        ]

    def _records(self, num, partition):
        return _ask("list", num=num)

    def get_log(self, job_id):
        return _ask("log", job_id=job_id)

    def stop(self, *, job_id=None, regex=None, group=None, user=None, partition=None, status=None, confirm=False):
        if job_id is not None:
            ids = [job_id]
        elif isinstance(self, Volc) or any([regex, group, user, partition, status]):
            jobs = self.list_jobs(regex=regex, user=user, partition=partition, status=status)
            ids = [job.job_id for job in jobs if job.status in (JobStatus.QUEUING, JobStatus.RUNNING)]
        else:
            raise ValueError("Give a job id or a filter")
        if not confirm or input(f"Stop {len(ids)} jobs? ") == "y":
            for each in ids:
                _ask("stop", job_id=each)

    async def async_get_job_info(self, job_id, verbose=False):
        return self.get_job_info(job_id, verbose)

    async def async_get_log(self, job_id):
        return self.get_log(job_id)

    def _schema(self, record):
        return JobSchema(**{**record, "status": self._status(record["status"])})

    def _status(self, word):
        return self._states.get(word, JobStatus.UNRECORGNIZED)


class Aliyun(_Cluster):
    _states = _states(
        QUEUING="Creating Queuing Dequeued",
        RUNNING="Initialized Starting WorkflowServiceStarting Running Terminating",
        SUCCEEDED="Succeeded",
        FAILED="Failed Terminated",
        STOPPED="Stopped",
    )

    def _create(self, **arguments):
        """Through requests, as in the package, which sends a call ten times if its connection fails."""
        import requests
        from urllib3.exceptions import MaxRetryError, NewConnectionError, ProtocolError

        class Platform(requests.adapters.HTTPAdapter):
            def send(self, request, **_):
                value = _ask("create", **json.loads(request.body))
                if value == {"broken": "reset"}:
                    raise requests.ConnectionError(ProtocolError("Connection aborted.", ConnectionResetError()))
                if value == {"broken": "not_connected"}:
                    raise requests.ConnectionError(MaxRetryError(None, "/", NewConnectionError(None, "refused")))
                response = requests.Response()
                response.status_code, response.raw = 200, io.BytesIO(value.encode())
                return response

        session = requests.Session()
        session.mount("http://", Platform())
        for _ in range(10):
            with contextlib.suppress(requests.ConnectionError):
                return session.post("http://127.0.0.1/jobs", json=arguments).text
        raise requests.RequestException("too many tries")


class Volc(_Cluster):
    _listed = 100
    _states = _states(
        QUEUING="Queue Deploying Waiting None",
        RUNNING="Running Stopping Deleting",
        SUCCEEDED="Success",
        FAILED="Failed Abnormal FailedHolding",
        STOPPED="Stopped Killed",
    )

    def list_jobs(self, *, user=None, **filters):
        if user is not None:
            raise ValueError("volc cannot filter by user")
        return super().list_jobs(**filters)

    def _records(self, num, partition):
        """Those of one queue, by default the config's."""
        return _ask("list", num=num, partition=partition.name if partition else _SECTION["partition"])

    def _create(self, **arguments):
        if (gpus := arguments["params"]["gpus_per_task"]) not in (0, 1, 2, 4, 8):
            raise ValueError(f"Cannot find flavor with {gpus} GPUs")
        return super()._create(**arguments)

    def _status(self, word):
        return self._states.get(word, word)


class Brainpp(_Cluster):
    _states = _states(QUEUING="Pending", RUNNING="Running", SUCCEEDED="Succeeded", FAILED="Failed", STOPPED="Stopped")
    client = SimpleNamespace(list=lambda: [SimpleNamespace(_record=r) for r in _ask("list", num=None)])

    def _get_job_name(self, job):
        return job._record["job_id"]


class Ssp(_Cluster):
    _states = Brainpp._states

    def get_log(self, job_id, worker=None, lines=100, hours=None, msg=None):
        """A live log is one worker's. With ``hours`` or ``msg``, the stored logs of all are searched.

        Which 10,000 rows a search keeps is not documented. The first are the worse case.
        """
        rows = super().get_log(job_id).splitlines(True)
        if hours or msg:
            return "".join([row for row in rows if (msg or "") in row][:10_000])
        if worker is None:
            raise ValueError("A realtime log needs a worker")
        return "".join(rows[-lines:])
