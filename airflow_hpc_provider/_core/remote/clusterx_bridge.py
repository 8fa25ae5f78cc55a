"""Calls the site's clusterx package, which prompts, logs and takes logging over, in a process of its own.

Standard input holds one JSON request. The last line of standard output is the answer, ``{"value": ...}`` or
``{"fatal": ...}``; the empty lines before it show that work goes on. All else goes to standard error.
"""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import re
import signal
import sys
import time
from typing import Any, Callable, Dict, Iterator, List, Optional

Json = Dict[str, Any]

CONFIG = "~/.config/clusterx.yaml"
# Fewer jobs than this cost less to ask for one by one than to find in a listing.
WORTH_A_LISTING = 3
MOST_MARKED = 2 * 1024**2
LOG_HOURS = 24
# A search of stored logs gives no more.
MOST_ROWS = 10000
ANCHOR = 200


class Fatal(Exception):
    """The package cannot be used here. Nothing was sent."""


class Failed(Exception):
    """One call failed. The package has no error types to tell why."""


class Late(BaseException):
    """Not an Exception, which the package's own retrying would swallow."""


class Broken(BaseException):
    """A request that may have arrived has lost its reply. Not an Exception, for the same reason."""


@contextlib.contextmanager
def sent_once() -> Iterator[None]:
    """After a connection error the package sends its request again, which can make a second job."""
    if importlib.util.find_spec("requests") is None:
        yield
        return
    requests: Any = importlib.import_module("requests")
    send = requests.Session.send

    def send_once(session: Any, request: Any, **options: Any) -> Any:
        try:
            return send(session, request, **options)
        except (requests.ConnectionError, requests.Timeout) as error:
            cause = type(getattr(error.args[0], "reason", None)).__name__ if error.args else ""
            if request.method == "GET" or cause in ("NewConnectionError", "NameResolutionError", "ConnectTimeoutError"):
                raise
            raise Broken(error) from None

    requests.Session.send = send_once
    try:
        yield
    finally:
        requests.Session.send = send


def told(error: BaseException) -> str:
    if hasattr(error, "errors") and hasattr(error, "error_count"):
        # Without the values, which hold the job's variables.
        return "; ".join("{}: {}".format(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
    return " ".join("{}: {}".format(type(error).__name__, error).split())[:600]


def described(job: Any) -> Json:
    times = {key: str(getattr(job, key, None) or "") for key in ("start_time", "end_time")}
    status = getattr(job.status, "value", job.status)
    return dict(times, id=str(job.job_id), name=str(getattr(job, "job_name", None) or ""), status=str(status))


class Bridge:
    def __init__(self, timeout: float, list_size: int, alive: Callable[[], Any]) -> None:
        self.timeout, self.list_size, self.alive = timeout, list_size, alive
        self.hung = False
        if importlib.util.find_spec("clusterx") is None:
            raise Fatal(
                "{} cannot import clusterx. Set the connection's python to an interpreter that has your site's "
                "build. The package of that name on PyPI is unrelated.".format(sys.executable)
            )
        config = os.path.expanduser(os.environ.get("CLUSTERX_CFG_PATH") or CONFIG)
        if not os.path.exists(config):
            raise Fatal("There is no {}. Run `clusterx config` there once.".format(config))
        try:
            self.backend = self.call(importlib.import_module, "clusterx.config").CLUSTER
            entry = self.call(importlib.import_module, "clusterx.launcher").CLUSTER_MAPPING[self.backend]
        except (Failed, AttributeError, KeyError) as error:
            if self.hung:
                raise
            raise Fatal(
                "clusterx cannot be loaded ({}). Check {}, and that the package is your site's build and not "
                "the unrelated one on PyPI.".format(error, config)
            ) from None
        if entry["type"] is None:
            why = str(entry.get("traceback")).strip().splitlines()[-1]
            raise Fatal("clusterx cannot load its {} back end: {}. Install what it needs.".format(self.backend, why))
        self.params = entry["params"]
        self.cluster = self.call(entry["type"])

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After one call has hung, the others fail at once."""
        if self.hung:
            raise Failed("an earlier call timed out")
        self.alive()
        signal.setitimer(signal.ITIMER_REAL, self.timeout)
        try:
            return function(*args, **kwargs)
        except Late:
            self.hung = True
            raise Failed(
                "the call timed out after {:g} s (the connection's call_timeout)".format(self.timeout)
            ) from None
        except (Exception, SystemExit, Broken) as error:
            raise Failed(told(error)) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def get(self, job_id: str) -> Json:
        job: Json = self.call(lambda: described(self.cluster.get_job_info(job_id)))
        return job

    def listing(self, size: int, **filters: Any) -> List[Json]:
        jobs: List[Json] = self.call(lambda: list(map(described, self.cluster.list_jobs(num=size, **filters) or ())))
        return jobs

    def about(self) -> str:
        self.listing(1)
        return str(self.backend)

    def check(self, params: List[Json]) -> Json:
        return {"backend": str(self.backend), "flaws": [self.flaw(each) for each in params]}

    def flaw(self, params: Json) -> Optional[str]:
        # The model would drop an unknown field without a word.
        unknown = sorted(set(params) - set(self.params.model_fields))
        if unknown:
            return "the {} back end has no parameter {!r}. It has: {}".format(
                self.backend, unknown[0], ", ".join(self.params.model_fields)
            )
        try:
            self.params(**params)
        except Exception as error:
            return told(error)
        return None

    def run(self, params: List[Json]) -> List[Json]:
        """Up to the first that fails."""
        answers: List[Json] = []
        for each in params:
            flaw = self.flaw(each)
            if flaw:
                return [*answers, {"invalid": flaw}]
            try:
                with sent_once():
                    job_id = self.call(lambda given: str(self.cluster.run(self.params(**given)).job_id), each)
                answers.append({"id": job_id})
            except Failed as error:
                return [*answers, {"error": str(error)}]
        return answers

    def find(self, label: str, name: str, queue: Optional[str], tries: int, interval: float) -> List[Json]:
        """The jobs with ``label`` in their name. Fails unless one of the last round's listings worked."""
        # volc lists the jobs of one queue, by default the config's.
        scope = (
            {"partition": self.call(self.params, partition=queue).partition} if queue and self.backend == "volc" else {}
        )
        for _ in range(tries - 1):
            try:
                jobs = self.search(label, name, scope)
                if jobs:
                    return jobs
            except Failed:
                if self.hung:
                    raise
            time.sleep(interval)
        return self.search(label, name, scope)

    def search(self, label: str, name: str, scope: Json) -> List[Json]:
        ours = re.compile(re.escape(label) + "(-|$)")

        def by_client() -> List[Json]:
            # Only brainpp has these, and there a job's name is its id.
            names = self.call(lambda: list(map(self.cluster._get_job_name, self.cluster.client.list() or ())))
            return [self.get(each) for each in names if ours.search(str(each))]

        def further() -> List[Json]:
            # A listing is cut before it is filtered.
            jobs = self.listing(self.list_size, **scope)
            return jobs if len(jobs) < self.list_size else self.listing(10 * self.list_size, **scope)

        ways: List[Callable[[], List[Json]]] = [
            lambda: self.listing(self.list_size, regex=ours.pattern, **scope),
            further,
            by_client,
            lambda: [self.get(name)],
        ]
        errors = []
        for way in ways:
            try:
                jobs = [job for job in way() if ours.search(job["name"]) or ours.search(job["id"])]
            except Failed as error:
                errors.append(error)
                continue
            if jobs:
                return jobs
        if len(errors) == len(ways):
            raise errors[0]
        return []

    def poll(self, ids: List[str], twins: List[str], marks: Dict[str, str]) -> Json:
        """By id: a job; None for one that the platform does not know; nothing where that is in doubt.

        Also the listed jobs with a label in ``twins``. A failed job brings the verdict in its log.
        """
        listed: Optional[List[Json]] = None
        if twins or len(ids) >= WORTH_A_LISTING:
            listed = self.listed(len(ids))
        known = {job["id"]: job for job in listed or ()}
        jobs: Dict[str, Optional[Json]] = {each: known[each] for each in ids if each in known}
        errors: Dict[str, Failed] = {}
        for each in ids:
            if each not in jobs and (jobs or listed is not None or len(errors) < WORTH_A_LISTING):
                try:
                    jobs[each] = self.get(each)
                except Failed as error:
                    errors[each] = error
        if errors:
            jobs.update(self.settle(list(errors), self.listed(len(ids)) if listed is None else listed))
            if not jobs:
                raise next(iter(errors.values()))
        for each, job in jobs.items():
            if job and job["status"] == "Failed" and each in marks:
                job["verdict"] = self.log(each, marks[each], 0, 0).get("verdict")
        return {"jobs": jobs, "twins": [job for job in listed or () if any(each in job["name"] for each in twins)]}

    def listed(self, count: int) -> Optional[List[Json]]:
        try:
            return self.listing(max(self.list_size, 2 * count))
        except Failed:
            return None

    def settle(self, ids: List[str], listed: Optional[List[Json]]) -> Dict[str, Optional[Json]]:
        """No error means "not found". A job is gone if it is not listed, and fails again while others can be had."""
        known = {job["id"]: job for job in listed or ()}
        jobs: Dict[str, Optional[Json]] = {each: known[each] for each in ids if each in known}
        if listed is None:
            return jobs
        try:
            if listed:
                self.get(listed[0]["id"])
        except Failed:
            return jobs
        for each in set(ids) - set(jobs):
            try:
                jobs[each] = self.get(each)
            except Failed:
                if not self.hung:
                    jobs[each] = None
        return jobs

    def stop(self, ids: List[str]) -> Dict[str, str]:
        """The errors by id, for jobs that are still live."""
        errors = {}
        # Without an id, volc stops every job that it lists.
        for each in filter(None, ids):
            try:
                self.call(self.cluster.stop, job_id=each)
            except Failed as error:
                try:
                    live = self.get(each)["status"] not in ("Succeeded", "Failed", "Stopped")
                except Failed:
                    live = True
                if live:
                    errors[each] = str(error)
        return errors

    def logs(self, requests: List[Json]) -> List[Json]:
        return [self.log(**each) for each in requests]

    def log(self, job_id: str, mark: str, offset: int, limit: int, anchor: str = "") -> Json:
        """The verdict and the archive on the lines with ``mark``, and the end of the other text beyond ``offset``.

        Some back ends give only a log's last lines, in which the place is found by the ``anchor`` of the last answer.
        """
        # On ssp a live log needs a worker's name, and a search of the last hours does not.
        takes = inspect.signature(self.cluster.get_log).parameters
        search = {"hours": LOG_HOURS} if "hours" in takes else {}
        try:
            lines = ours = str(self.call(self.cluster.get_log, job_id, **search) or "").splitlines(True)
            if "msg" in takes and len(lines) >= MOST_ROWS:
                ours = str(self.call(self.cluster.get_log, job_id, msg=mark, **search) or "").splitlines() or lines
        except Failed as error:
            return {"error": str(error)}
        plain = "".join(line for line in lines if mark not in line).encode(errors="replace")
        marked = [line.partition(mark)[2].strip() for line in ours if mark in line]
        packed = [line for line in marked if " " not in line]
        before, start = bytes.fromhex(anchor), min(offset, len(plain))
        if not plain[:start].endswith(before) or (offset > start and not before):
            start = plain.rfind(before) + len(before) if before and before in plain else 0
        return {
            "text": plain[max(start, len(plain) - limit) :].decode(errors="replace"),
            "size": offset + len(plain) - start,
            "anchor": plain[-ANCHOR:].hex(),
            "verdict": next((line for line in reversed(marked) if " " in line), None),
            "packed": packed if sum(map(len, packed)) <= MOST_MARKED else [],
        }


def on_alarm(*_: Any) -> None:
    raise Late


def main() -> None:
    request = json.load(sys.stdin)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A checkout of clusterx in the home folder must not pass for the package.
    sys.path[:] = filter(None, sys.path)
    if not request["keep_proxy"]:
        for name in list(os.environ):
            if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
                del os.environ[name]
    signal.signal(signal.SIGALRM, on_alarm)
    try:
        bridge = Bridge(request["timeout"], request["list_size"], lambda: answers.write("\n"))
        answer = {"value": getattr(bridge, request["op"])(**request["arguments"])}
    except Fatal as error:
        answer = {"fatal": str(error)}
    except Failed as error:
        answer = {"failed": str(error)}
    answers.write(json.dumps(answer) + "\n")
    # A call that timed out may have left threads behind.
    os._exit(0)


if __name__ == "__main__":
    main()
