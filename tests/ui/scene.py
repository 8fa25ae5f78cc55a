"""A stage whose looks are scripted, for what a real cluster cannot be made to show on cue or in bulk."""

import base64
import json
import time
import zlib
from types import SimpleNamespace

from airflow.sdk.execution_time.comms import DeleteXCom, SetXCom, XComResult

from airflow_hpc_provider._airflow.display.observer import TaskObserver
from airflow_hpc_provider._core.engine.decide.progress import note_look
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.model.ledger import Ledger, Rules, Try
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import JobFiles, LogPiece
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.model.submission import Submission

TASK = {"dag_id": "dag", "run_id": "run", "task_id": "task", "map_index": -1}


class Supervisor:
    """Answers for XCom as the process above a worker or a triggerer does."""

    def __init__(self):
        self.values = {}
        self.requests = []
        self.before = lambda request: None

    def send(self, request):
        self.before(request)
        self.requests.append(request)
        if isinstance(request, SetXCom):
            self.values[request.key] = json.loads(json.dumps(request.value, allow_nan=False))
        elif isinstance(request, DeleteXCom):
            self.values.pop(request.key, None)
        return XComResult(key=request.key, value=self.values.get(request.key))

    def view(self):
        return view_in(self.values.get)


def view_in(xcom):
    """What the tab would read, given the value of each key."""
    head = xcom("_hpc_stage")
    return json.loads(zlib.decompress(base64.b64decode(((head.get("live") and xcom(head["live"])) or head)["view"])))


class Lines(list):
    def info(self, message, *arguments):
        self.append(message % arguments)

    warning = info

    def take(self):
        taken, self[:] = list(self), []
        return taken


class Cluster:
    """The watcher and its scheduler."""

    title = "Slurm on login"

    def __init__(self, job_url):
        self.scheduler = self.staging = self
        self.site = Site(job_url=job_url)
        self.poll_seconds = 0.25
        self.printed, self.left = {}, {}

    def native_id(self, submission, element):
        return submission.native_id if len(submission.slots) == 1 else f"{submission.native_id}_{element}"

    async def preview(self, ledger, attempts, mask):
        return {each.job.slot: self.left.get(each.job.slot) or JobFiles(objectives=each.job.slot) for each in attempts}

    async def read_logs(self, ledger, requests):
        texts = [self.printed.get((each.slot, each.stream), b"") for each in requests]
        return [
            LogPiece(text[each.offset :][-each.limit :], len(text)) if len(text) > each.offset else None
            for each, text in zip(requests, texts, strict=True)
        ]


class Scene:
    """`worker()` takes a turn and starts a trigger; `look()` is one of that trigger's looks."""

    def __init__(self, names, job_url=None, **rules):
        request = Request(cpus=4, memory=2**33)
        self.jobs = {at: FrozenJob(name, at, at, name, request) for at, name in enumerate(names)}
        self.ledger = Ledger(
            stage_name="sweep",
            scheduler="slurm",
            conn_id="cluster",
            origin=TASK,
            rules=Rules(**rules),
            current=Try(opening=False),
            single=len(names) == 1,
            revision="first",
            slots=set(self.jobs),
        )
        self.cluster = Cluster(job_url)
        self.tracker = SimpleNamespace(watcher=self.cluster)
        self.logs = SimpleNamespace(results=SimpleNamespace(known=[]))
        self.log = Lines()

    def submit(self, slots=None, attempt=1, ago=60):
        submission = Submission(
            slots=set(self.jobs if slots is None else slots),
            attempt=attempt,
            try_number=self.ledger.current.number,
            submitted_at=time.time() - ago,
            native_id=str(700 + len(self.ledger.submissions)),
        )
        self.ledger.submissions.append(submission)
        return self

    def worker(self):
        self.ledger.current.worked_at = time.time()
        TaskObserver(self.ledger, self.log).waiting(self)
        return self.start_trigger()

    def start_trigger(self):
        self.trigger = TaskObserver(self.ledger, self.log)
        return self

    async def look(self, observations, *, flush=True):
        note_look(self.ledger, observations, time.time(), grace=60)
        await self.trigger.seen(self.ledger, observations, self.cluster)
        if flush:
            await self.trigger.flush()
        return self.log.take()

    def end(self, remains=None):
        statuses = [*report.job_statuses(self.ledger, self.jobs, self.jobs, remains or {}, self.cluster).values()]
        TaskObserver(self.ledger, self.log).ended(self, report.stage_result(self.ledger, statuses))
        return self.log.take()
