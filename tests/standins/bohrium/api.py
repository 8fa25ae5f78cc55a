"""The job API: routes, checks and replies."""

import io
import itertools
import json
import re
import secrets
import time
import zipfile
from dataclasses import dataclass

from tests.standins import CLEAN_PATH, Job
from tests.standins.bohrium.wire import Failure, Raw, required

_BOHR_OFFSET = 7_000_000
_FIREWALL = re.compile(r"[;|`]|&&|\$\(|\b(curl|wget|eval|rm|cat|chmod|export)\b")
_MACHINE = re.compile(r"c\d+_m\d+_cpu\w*|(c\d+_m\d+_)?\d+ \* .+")
_OPTIONAL = {
    int: "nnode diskSize maxRunTime maxRescheduleTimes onDemand checkpointTime jobGroupId realUserId",
    list: "logFiles outFiles datasetPath checkpointFiles",
    str: "platform region downloadPath sessionId jobName",
}
_ROUTES = [
    ("always", "GET v1/ak/get", "check_key"),
    ("always", "POST v1/job_group/add", "group"),
    ("always", "POST v1/(?:sandbox/)?job/create", "create"),
    ("always", "POST v1/sandbox/job/add", "add"),
    ("v1_watching", "GET v1/(?:sandbox/)?job/list", "list"),
    ("v1_detail", r"GET v1/(?:sandbox/)?job/([0-9a-f]+)", "detail"),
    ("v1_watching", r"GET v1/(?:sandbox/)?job/([0-9a-f]+)/log", "log"),
    ("v1_watching", r"POST v1/(?:sandbox/)?job/terminate/([0-9a-f]+)", "terminate"),
    ("always", r"POST v1/(?:sandbox/)?job/kill/([0-9a-f]+)", "kill"),
    ("always", r"POST v1/(?:sandbox/)?job/del/([0-9a-f]+)", "delete"),
    ("v2", "POST v2/job/add", "add"),
    ("documented", "POST v4/job_group/add", "group"),
    ("documented", "POST v4/job/create", "create"),
    ("documented", "POST v4/job/add", "add"),
    ("documented", r"POST v4/job/kill/([0-9a-f]+)", "kill"),
    ("all", "GET v4/job/list", "list"),
    ("all", r"GET v4/job/detail/([0-9a-f]+)", "detail"),
    ("all", r"GET v4/job/([0-9a-f]+)/log", "log"),
    ("all", r"POST v4/job/terminate/([0-9a-f]+)", "terminate"),
]


@dataclass(frozen=True)
class Group:
    name: str
    ids: dict
    added: bool = False


class Api:
    def __init__(self, service):
        self.service = service
        self.groups = []
        self.created = {}
        self._numbers = itertools.count(1001)

    @property
    def quirks(self):
        return self.service.quirks

    def answer(self, request):
        name, ids = self._route(request)
        if name is None:
            if self.quirks.json_404:
                raise Failure("no such route", code=404, status=404)
            return Raw(404, b"404 page not found", {"Content-Type": "text/plain"})
        self.service.calls[name] += 1
        if self.service._meets("rate_limited"):
            return Raw(429, b"Too Many Requests", {"Retry-After": "1"})
        keys = [request.headers.get("accesskey"), request.query.get("accessKey")]
        if self.quirks.bearer_suffices:
            keys.append(request.bearer)
        if self.service.access_key not in keys:
            raise Failure("AccessKey Invalid", code=2000, status=401)
        if self.service.app_key and request.headers.get("x-app-key") != self.service.app_key:
            raise Failure("AppKey Invalid", code=2000, status=401)
        if fault := self._fault(name):
            return fault
        if not ids:
            return getattr(self, name)(request)
        job_id = int(ids[0]) - _BOHR_OFFSET if "/detail/" in request.path else _on_the_wire(ids[0])
        if job_id == self.service.foreign_job_id:
            raise Failure("Permission error")
        job = self._visible(request).get(str(job_id))
        if job is None and self.quirks.unknown_job != "empty":
            raise Failure("record not found", status=404 if self.quirks.unknown_job == "404" else None)
        return job and getattr(self, name)(request, job)

    def check_key(self, request):
        return {"user_id": 77, "orgId": 7}

    def group(self, request):
        body = self._project_body(request)
        return {"groupId": self._new_group(required(body, "name", str), added=True).ids["groupId"]}

    def create(self, request):
        body = self._project_body(request)
        name = body.get("name") or ""
        if wanted := body.get("bohrGroupId"):
            kinds = ["groupId", "jobGroupId"] if self.quirks.create_takes_job_group_id else ["groupId"]
            group = next((g for g in self.groups if wanted in [g.ids[kind] for kind in kinds]), None)
            if group is None:
                raise Failure("job group not found")
        else:
            group = self._new_group(name)
        job = Job(self._new_id(request), name, {})
        job.notes.update(group=group, sandbox="/sandbox/" in request.path)
        self.created[job.id] = job
        store_path = f"jobs/{job.id}/{secrets.token_hex(4)}/input/"
        reply = {"jobId": _on_the_wire(job.id), "storePath": store_path}
        reply["token"] = self.service.storage.grant(store_path)
        if self.quirks.store_host:
            reply.update(storeHost=self.service.storage_url, jobGroupId=group.ids["jobGroupId"])
        return reply

    def add(self, request):
        body = self._project_body(request)
        if _FIREWALL.search(required(body, "cmd", str)):
            return Raw(405, b"<html><title>405</title>Your request has been blocked.</html>")
        required(body, "jobId", str if "/sandbox/" in request.path else int)
        self._check_add(body)
        created = self.created.get(str(body["jobId"]))
        if created is None or created.notes["sandbox"] != ("/sandbox/" in request.path):
            raise Failure("jobId does not come from create")
        # The one sequence that the vendor has verified under v4 names the group again.
        group = created.notes["group"]
        if "/v4/" in request.path and group.added and body.get("jobGroupId") != group.ids["groupId"]:
            raise Failure("jobGroupId is not that of the created job")
        if self.service._meets("refused"):
            raise Failure("Insufficient balance")
        if not self.service._has_room():
            raise Failure("The number of jobs has reached the limit")
        if created.id in self.service.jobs and self.quirks.second_add == "refuse":
            raise Failure("job already submitted")
        reply = {"jobId": _on_the_wire(created.id), "jobGroupId": created.notes["group"].ids["jobGroupId"]}

        def accept():
            if created.id in self.service.jobs:
                if self.quirks.second_add != "duplicate":
                    return
                reply["jobId"] = _on_the_wire(self._new_id(request))
            self.service._enqueue(self._job(str(reply["jobId"]), body, created))

        if not self.service._submit(accept):
            return Raw(None)
        if "/v4/" in request.path:
            reply["bohrJobId"] = reply["jobId"] + _BOHR_OFFSET
        return reply

    def list(self, request):
        page, size = _number(request, "page", 1), _number(request, "pageSize", 10)
        if page < 1 or size < 1:
            raise Failure("page and pageSize start at 1")
        size = min(size, self.quirks.page_limit)
        jobs = sorted(self._visible(request).values(), key=lambda job: -job.submitted_at)
        if group := _number(request, "groupId", 0):
            jobs = [job for job in jobs if job.notes["group"].ids[self.quirks.list_filters_by] == group]
        for job in jobs:
            job.notes["listings"] = job.notes.get("listings", 0) + 1
        jobs = [job for job in jobs if job.notes["listings"] > self.quirks.list_lag]
        if "status" in request.query:
            jobs = [job for job in jobs if self._status(job)[0] == _number(request, "status", 0)]
        keys = ["id", "jobName", "status"]
        reply = {"total": len(jobs), "pageSize": size}
        if self.quirks.rich_list:
            keys += ["webStatus", "exitCode", "errorInfo"]
            reply["totalPage"] = -(-len(jobs) // size)
        looks = map(self._look, jobs[(page - 1) * size : page * size])
        return {**reply, "items": [{key: look[key] for key in keys} for look in looks]}

    def detail(self, request, job):
        if self.service._meets("incomplete_detail"):
            return {"id": _on_the_wire(job.id)}
        reply = self._look(job)
        if not self.quirks.exit_code:
            del reply["exitCode"]
        if reply["endTime"] and (result := job.notes.get("result")):
            link = self.service.storage.link
            reply["resultUrl"] = link(result)
            out_file = {"name": "out.zip", "url": link(result), "size": len(result)}
            logs = [{"name": n, "url": link(text), "size": len(text)} for n, text in job.notes["logs"]]
            reply["jobFiles"] = {"logFiles": logs, "inputFiles": [], "outFiles": [out_file]}
        return reply

    def log(self, request, job):
        name = request.query.get("logFile", "STDOUTERR")
        registered = ["STDOUTERR", *(job.request.get("logFiles") or [])]
        if name not in registered or not job.cwd or not (job.cwd / name).is_file():
            return {}
        content = (job.cwd / name).read_bytes()
        page, size = _number(request, "page", -1), max(_number(request, "pageSize", 8192), 1)
        if page < 1:
            page = max(-(-len(content) // size), 1) if self.quirks.log_last_page else 1
        text = content[(page - 1) * size : page * size].decode(errors="replace")
        if self.quirks.log_form == "plain":
            return {"log": text}
        return {"log": json.dumps({"log": text if self.quirks.log_form == "json_text" else text.splitlines()})}

    def terminate(self, request, job):
        if job.state == "queued":
            raise Failure("only a running job can be terminated")
        self.service._stop(job, "terminated")

    def kill(self, request, job):
        if job.state == "ended":
            raise Failure("the job has already ended")
        self.service._stop(job, "killed")

    def delete(self, request, job):
        # Nothing says that deleting the record stops the job.
        job.forgotten = True

    def _route(self, request):
        offered = {"always", "v2" if self.quirks.v2_add else "", self.quirks.v4}
        offered |= {kind for kind in ("v1_detail", "v1_watching") if getattr(self.quirks, kind)}
        if self.quirks.v4 == "all":
            offered.add("documented")
        line = f"{request.method} {request.path.removeprefix('/openapi/')}"
        for kind, pattern, name in _ROUTES:
            if kind in offered and (match := re.fullmatch(pattern, line)):
                return name, match.groups()
        return None, ()

    def _fault(self, name):
        fault = {"list": "status_fails", "detail": "status_fails", "log": "log_fails"}.get(name)
        if self.service._meets("cancel_fails" if name in ("kill", "terminate") else fault):
            return Raw(502, b"<h1>502 Bad Gateway</h1>")
        if fault == "status_fails" and self.service._meets("status_garbage"):
            return Raw(200, b'<html>Maintenance 2 of 5 {"code": 0, "data"')
        return None

    def _visible(self, request):
        jobs = {**(self.created if self.quirks.created_is_visible else {}), **self.service.jobs}
        sandbox = "/sandbox/" in request.path
        return {key: job for key, job in jobs.items() if not job.forgotten and job.notes["sandbox"] == sandbox}

    def _project_body(self, request):
        body = request.json()
        if required(body, "projectId", int) != self.service.project_id:
            raise Failure("Permission error")
        return body

    def _new_id(self, request):
        return secrets.token_hex(16) if "/sandbox/" in request.path else str(next(self._numbers))

    def _new_group(self, name, added=False):
        number = next(self._numbers)
        self.groups.append(Group(name, {"groupId": number + 500_000, "jobGroupId": number + 900_000}, added))
        return self.groups[-1]

    def _check_add(self, body):
        for kind, keys in _OPTIONAL.items():
            for key in keys.split():
                if body.get(key) is not None and type(body[key]) is not kind:
                    raise Failure(f"{key} must be {kind.__name__}")
        if body.get("jobType") != "container":
            raise Failure("jobType must be container")
        if "/" not in required(body, "imageName", str):
            raise Failure("imageName must be a full image address")
        if not _MACHINE.fullmatch(required(body, "scassType", str)):
            raise Failure("scassType is not a machine type")
        if (body.get("inputFileType"), body.get("inputFileMethod")) != (3, 1):
            raise Failure("one uploaded zip needs inputFileType 3 and inputFileMethod 1")
        for path in (body.get("logFiles") or []) + (body.get("outFiles") or []):
            if not isinstance(path, str) or path.startswith("/") or ".." in path.split("/"):
                raise Failure("logFiles and outFiles must be relative paths")
        for key in required(body, "ossPath", list):
            if not zipfile.is_zipfile(io.BytesIO(self.service.storage.objects.get(str(key), b""))):
                raise Failure(f"ossPath {key} is not an uploaded zip")

    def _job(self, job_id, body, created):
        home = self.service.folder / secrets.token_hex(6)
        folder = home / "input"
        folder.mkdir(parents=True)
        for key in body["ossPath"]:
            # This drops file modes, which the service is not known to keep.
            zipfile.ZipFile(io.BytesIO(self.service.storage.objects[key])).extractall(folder)
        return Job(
            job_id,
            body.get("jobName") or created.name,
            body,
            argv=["bash", "-c", body["cmd"]],
            env={"PATH": CLEAN_PATH, "HOME": str(home)},
            cwd=folder,
            stdout=folder / "STDOUTERR",
            time_limit=(body.get("maxRunTime") or 0) * self.service.minute,
            notes={key: created.notes[key] for key in ("group", "sandbox")},
        )

    def _status(self, job):
        """``status`` and ``webStatus``."""
        if isinstance(job.forced_state, tuple):
            return job.forced_state
        if job.forced_state is not None:
            return job.forced_state, job.forced_state
        if job.state == "queued":
            code = self.quirks.queued_status if job.request else 0
        elif job.state == "running":
            code = {"killed": 7, "terminated": 6, "timeout": 4}.get(job.cause, 1)
        elif job.cause:
            at_limit = 2 if self.quirks.terminates_at_limit else -1
            code = {"killed": self.quirks.killed_status, "terminated": 2, "timeout": at_limit}.get(job.cause, -1)
        elif job.notes.get("looks", 0) < self.quirks.uploading_looks:
            code = 8
        else:
            code = 2 if job.succeeded else -1
        return code if self.quirks.fine_status else {7: 4, 8: 1}.get(code, code), code

    def _look(self, job):
        status, web_status = self._status(job)
        if job.state == "ended":
            job.notes["looks"] = job.notes.get("looks", 0) + 1
        ended = job.state == "ended" and status in (-1, 2, 5)
        code = job.exit_code if ended and not job.cause else 0
        error = "exceeded the maximum run time" if status == -1 and job.cause == "timeout" else ""
        spent = (job.ended_at or time.time()) - job.started_at if job.started_at else 0
        return {
            "id": _on_the_wire(job.id),
            "bohrId": job.id if job.notes["sandbox"] else int(job.id) + _BOHR_OFFSET,
            "jobName": job.name,
            "jobGroupId": job.notes["group"].ids["jobGroupId"],
            "jobGroupName": job.notes["group"].name,
            "cmd": job.request.get("cmd", ""),
            "status": status,
            "webStatus": web_status,
            "exitCode": code,
            "errorInfo": job.notes.get("error_info") or (f"job failed, exit code: {code}" if code else error),
            "resultUrl": "",
            "spendTime": int(spent * 60 / self.service.minute),
            "cost": "0.01",
            "createTime": _stamp(job.submitted_at),
            "endTime": _stamp(job.ended_at) if ended else "",
        }


def _on_the_wire(job_id):
    return job_id if len(job_id) == 32 else int(job_id)


def _number(request, key, default):
    try:
        return int(request.query.get(key, default))
    except ValueError:
        raise Failure(f"{key} must be a number") from None


def _stamp(moment):
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment + 8 * 3600))
