"""The test's side of the Bohrium stand-in."""

import io
import json
import secrets
import stat
import zipfile

from tests.standins import StandIn
from tests.standins.bohrium.api import Api
from tests.standins.bohrium.quirks import Quirks
from tests.standins.bohrium.storage import Storage
from tests.standins.bohrium.wire import Failure, Raw, loopback_server


class BohriumStandIn(StandIn):
    """Bohrium's API host and storage host, on two loopback ports. See `StandIn` for the shared controls.

    ::

        with BohriumStandIn(PROFILES["newer"]) as bohrium:
            run(bohrium.url, bohrium.storage_url, bohrium.access_key, bohrium.project_id)
            assert bohrium.calls["add"] == 1 and not bohrium.key_leaks() and not bohrium.live_jobs()

    Always give a client ``storage_url``: not every profile names the storage host in its replies, and a
    client's default is the public one. ``api_version`` is the generation to ask for, ``v1`` or ``v4``;
    ``IMAGE`` and ``MACHINE`` are accepted values.

    ``requests`` holds every `Request` to either host. ``calls`` counts ``check_key``, ``group``, ``create``,
    ``add``, ``list``, ``detail``, ``log``, ``terminate``, ``kill``, ``delete``, ``upload``,
    ``multipart_init``, ``multipart_part``, ``multipart_complete`` and ``download``. A submission is the
    body of an add; `force_state` takes a status number, or a pair of ``status`` and ``webStatus``.

    Attributes that a test may set: ``minute`` (seconds in a minute of ``maxRunTime``), ``max_upload_bytes``
    (of one request), ``access_key`` (change it to revoke the key), ``app_key`` (then required), and
    ``unsafe_zip``: ``parent``, ``absolute`` or ``symlink`` adds a member to later result zips that, unpacked
    naively, writes ``escaped`` outside the target (for the last two, at ``escape_path``).

    More faults: ``outage`` (both hosts drop connections), ``rate_limited``, ``incomplete_detail``,
    ``upload_fails``, ``download_fails`` and ``download_cut``. The submission faults apply to add. The
    wording of errors, the cap's included, is made up: the real service's is not known.
    """

    FAULTS = StandIn.FAULTS | {
        "outage",
        "rate_limited",
        "incomplete_detail",
        "upload_fails",
        "download_fails",
        "download_cut",
    }
    IMAGE = "images.example.org/tests/ubuntu:22.04"
    MACHINE = "c2_m4_cpu"
    project_id = 4242
    foreign_job_id = 13
    """A job of somebody else's."""

    def __init__(self, quirks=None, *, minute=60.0, **options):
        super().__init__(quirks or Quirks(), **options)
        self.minute = minute
        self.access_key = "key" + secrets.token_hex(16)
        self.app_key = None
        self.max_upload_bytes = 100 * 2**20
        self.unsafe_zip = None
        self.requests = []
        self.api = Api(self)
        self.storage = Storage(self)

    @property
    def api_version(self):
        return "v1" if self.quirks.v4 == "none" else "v4"

    def connection(self, **extras):
        """An Airflow connection, as JSON, that names both hosts."""
        site = {"project_id": self.project_id, "image": self.IMAGE, "machine_type": self.MACHINE}
        return {
            "conn_type": "bohrium",
            "host": self.url,
            "password": self.access_key,
            "extra": {"storage_url": self.storage_url, "api_version": self.api_version, **site, **extras},
        }

    def key_leaks(self):
        """The requests that had the access key in their URL or body, or took it to the storage host."""
        return [
            request
            for request in list(self.requests)
            if self.access_key in request.url
            or self.access_key.encode() in request.body
            or (request.host == "storage" and self.access_key in str(request.headers))
        ]

    def terminate(self, job_id):
        """Terminate a job as the web console would: it ends as Finished, with its results so far."""
        job = self.jobs[str(job_id)]
        self._stop(job, "terminated")
        self.wait_until(lambda: job.state == "ended")

    def _open(self):
        self.escape_path = self.folder / "escaped"
        self.url, self.storage_url = self._listen("api"), self._listen("storage")

    def _listen(self, host):
        server = loopback_server(host, self._answer)
        self._serve(server)
        return f"http://127.0.0.1:{server.server_port}"

    def _answer(self, request):
        with self.lock:
            self.requests.append(request)
            if self._meets("outage"):
                return Raw(None)
            try:
                data = (self.api if request.host == "api" else self.storage).answer(request)
            except Failure as failure:
                form = "message" if self.quirks.error_form == "message" and failure.code != 2000 else "error"
                text = {"msg": str(failure)} if self.quirks.error_form == "object" else str(failure)
                return self._json(failure.status or self.quirks.error_status, code=failure.code, **{form: text})
            if isinstance(data, Raw):
                return data
            older = request.host == "api" and "/v4/" not in request.path
            return self._json(200, code=self.quirks.success_code if older else 0, data=data)

    def _json(self, status, **body):
        if self._meets("noise"):
            body = {"notice": "Maintenance on 12 May, job 99", "traceId": 31337, **body}
        return Raw(status, json.dumps(body).encode(), {"Content-Type": "application/json"})

    def _finish(self, job):
        job.notes.pop("result", None)
        if job.cause in ("killed", "requeue"):
            return
        logs = job.request.get("logFiles") or []
        wanted = job.request.get("outFiles") or (["."] if self.quirks.empty_out_files_keeps_all else [])
        roots = [job.cwd / name for name in wanted + logs]
        files = sorted({path for root in roots for path in [root, *root.rglob("*")] if path.is_file()})
        if not files:
            return
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
            for path in files:
                archive.write(path, path.relative_to(job.cwd))
            if self.unsafe_zip:
                self._add_unsafe_member(archive)
        job.notes["logs"] = [(name, (job.cwd / name).read_bytes()) for name in logs if job.cwd / name in files]
        job.notes["result"] = content.getvalue()

    def _add_unsafe_member(self, archive):
        if self.unsafe_zip == "symlink":
            link = zipfile.ZipInfo("link")
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, str(self.folder))
        names = {"parent": "../escaped", "absolute": str(self.escape_path), "symlink": "link/escaped"}
        archive.writestr(names[self.unsafe_zip], "escaped")
