"""PanDA's web interface: credentials, the relay to iDDS, the sandbox cache, and tasks and their jobs."""

import gzip
import json
import os
import time
from pathlib import Path

import flask
import jwt
from flask import g, request
from idds.client.client import Client
from idds.client.clientmanager import ClientManager
from idds.common.utils import json_dumps, json_loads

MIB = 1024 * 1024
DAY = 24 * 3600
KEPT_FOR = 7 * DAY
ENVELOPE = {"command_name": str, "args": str, "kwargs": str, "manager": bool, "json_outputs": bool}
REFUSAL = "The site refuses this call"
NO_CREDENTIALS = "SSL secure connection is required"
PAST_KILLING = ("finished", "done", "prepared", "broken", "aborted", "toabort", "aborting", "failed")


def api_reply(success, message="", data=None):
    return {"success": success, "message": message, "data": data}


class Panda:
    def __init__(self, cache, key, idds_url, settings, agents, faults):
        cache.mkdir()
        self._cache, self._key, self._idds_url = cache, key, idds_url
        self._settings, self._agents, self._faults = settings, agents, faults
        self.calls = []
        self.app = app = flask.Flask("panda")
        app.before_request(self._identify)
        app.after_request(_in_the_form_asked_for)
        app.post("/server/panda/relay_idds_command")(self._relay)
        app.get("/cache/<name>")(self._download)
        app.post("/api/v1/file_server/upload_cache_file")(self._upload)
        app.post("/api/v1/file_server/touch_cache_file")(self._touch)
        app.post("/api/v1/task/kill")(self._kill)
        app.get("/api/v1/task/get_status")(self._task_status)
        app.get("/api/v1/task/get_job_ids")(self._job_ids)
        app.post("/api/v1/job/get_description_incl_archive")(self._job_records)

    def _identify(self):
        # Closing a connection with its request unread would reset it, and lose the reply.
        request.get_data()
        g.user, g.caller = None, "rejected"
        if "Authorization" in request.headers:
            scheme, _, token = request.headers["Authorization"].partition(" ")
            try:
                if scheme != "Bearer":
                    raise jwt.InvalidTokenError("Not a bearer token")
                claims = jwt.decode(token, self._key, ["HS256"], audience=request.headers.get("Origin"))
            except jwt.InvalidTokenError as error:
                self.calls.append(("token", "rejected", None))
                return f"ERROR : Token authentication failed. {error}", 403
            g.user, g.caller = claims["sub"], "job" if claims.get("pilot") else "client"
        elif certificate := request.environ["werkzeug.socket"].getpeercert():
            g.user, g.caller = certificate["subject"][0][0][1], "client"
        else:
            self.calls.append(("anonymous", "rejected", None))
            return api_reply(False, NO_CREDENTIALS) if request.path.startswith("/api/") else [False, NO_CREDENTIALS]
        return None

    def _answer(self, command, act, refusal=None):
        self.calls.append((command, g.caller, g.user))
        return self._faults.answer(command, g.caller, act, refusal or api_reply(False, REFUSAL))

    def _relay(self):
        envelope = _read_envelope()
        command, _, host = envelope["command_name"].partition("+")
        user, caller = g.user, g.caller

        def act():
            if host not in ("", self._idds_url):
                return [False, f"failed to execute command with ConnectionError: cannot reach {host}"]
            return self._call_idds(command, envelope, user, caller)

        if command in ("abort", "close", "abort_request", "close_request"):
            refusal = [True, [[-1, {"status": -1, "message": REFUSAL}]]]
        elif envelope.get("manager"):
            refusal = [True, [False, REFUSAL]]
        else:
            refusal = [False, f"failed to execute command with {REFUSAL}"]
        return self._answer(command, act, refusal)

    def _call_idds(self, command, envelope, user, caller):
        manager = envelope.get("manager")
        auth = {"auth_type": "oidc", "oidc_token": os.environ["IDDS_OIDC_TOKEN"], "vo": "panda"}
        client = ClientManager(self._idds_url) if manager else Client(self._idds_url, auth=auth)
        if not hasattr(client, command):
            return [False, f"{command} is not a command of iDDS {type(client).__name__}"]
        # The rest of the client's methods could reach beyond loopback, or change its identity.
        if not command.startswith(("get_", "submit", "add_", "send_", "abort", "close", "update_", "ping")):
            return [False, f"{command} is not relayed by this stand-in"]
        try:
            if manager and envelope.get("json_outputs"):
                client.setup_json_outputs()
            client.set_original_user(user_name=user)
            args, kwargs = json_loads(envelope.get("args", "[]")), json_loads(envelope.get("kwargs", "{}"))
            value = getattr(client, command)(*args, **kwargs)
        except Exception as error:
            return [False, f"failed to execute command with {error}"]
        if command == "get_messages" and caller == "client" and not self._settings.messages_visible:
            value = [True, []] if manager else []
        self._show_unknown_statuses(value)
        return flask.Response(json_dumps([True, value]), content_type="text/plain")

    def _show_unknown_statuses(self, value):
        """iDDS's database holds only the statuses that this release knows, so others are put in here."""
        for row in value if isinstance(value, list) else [value]:
            word = self._agents.unknown_statuses.get(row.get("transform_id")) if isinstance(row, dict) else None
            if word:
                field = "transform_status" if "transform_status" in row else "status"
                row[field] = json.loads(json_dumps(row[field]))
                row[field]["attributes"].update(_name_=word, _value_=99)

    def _cached(self, name):
        """Each other name of the server is a host with a disk of its own."""
        folder = self._cache if request.host.startswith("127.0.0.1:") else self._cache / request.host
        folder.mkdir(exist_ok=True)
        return folder / Path(name).name

    def _download(self, name):
        def act():
            # Under a gzip type the client would unzip it in transit, and then fail to unpack it.
            return flask.Response(path.read_bytes(), content_type="application/octet-stream")

        if not (path := self._cached(name)).is_file():
            flask.abort(404)
        return self._answer("download", act, ("Not Found", 404))

    def _upload(self):
        name, content = Path(request.files["file"].filename).name, request.files["file"].read()
        length, path = request.content_length, self._cached(name)

        def act():
            limit = 768 * MIB if name.startswith("sources.") else 10 * MIB
            if length > limit:
                return api_reply(False, f"ERROR: upload failure. Exceeded size limit {length // MIB} MB.")
            if path.exists():
                return api_reply(False, "ERROR: cannot overwrite file")
            path.write_bytes(content)
            return api_reply(True)

        return self._answer("upload", act)

    def _touch(self):
        path = self._cached(_read_argument("file_name", str))

        def act():
            try:
                os.utime(path)
            except OSError as error:
                return api_reply(False, f"Failed to touch file with: {type(error)} {error}")
            return api_reply(True)

        return self._answer("touch", act)

    def age_cache(self, days):
        for path in filter(Path.is_file, list(self._cache.rglob("*"))):
            touched = path.stat().st_mtime - days * DAY
            os.utime(path, (touched, touched))
            if time.time() - touched > KEPT_FOR:
                path.unlink()

    def _kill(self):
        task_id, user = _read_argument("task_id", int), g.user

        def act():
            task = self._agents.task(task_id)
            if task is None or task.owner != user or not self._settings.kill_permitted:
                return api_reply(False, "not the task owner or no production role")
            if task.task_status in PAST_KILLING:
                why = f"the kill command is not accepted if the task is in {task.task_status} status "
                return api_reply(False, f"Command rejected: {why}", 4)
            self._agents.kill(task)
            said = f"command=kill is registered for task ID {task_id}. will be executed in a few minutes"
            return api_reply(True, said, 0)

        return self._answer("task/kill", act)

    def _task_status(self):
        return self._about_task("task/get_status", lambda task: task.task_status, api_reply(False, "Task not found"))

    def _job_ids(self):
        return self._about_task(
            "task/get_job_ids", lambda task: [job["PandaID"] for job in task.jobs], api_reply(True, data=[])
        )

    def _about_task(self, command, read, unknown):
        task = self._agents.task(request.args.get("task_id", type=int) or flask.abort(400, "No task_id"))
        return self._answer(command, lambda: api_reply(True, data=read(task)) if task else unknown)

    def _job_records(self):
        ids = _read_argument("job_ids", list)
        return self._answer(
            "job/get_description_incl_archive",
            lambda: api_reply(True, data=[self._agents.job_record(each) for each in ids]),
        )


def _in_the_form_asked_for(response):
    """The API answers with a Python literal unless one of two headers is exactly JSON's type."""
    asked = "application/json" in (request.content_type, request.headers.get("Accept"))
    if request.path.startswith("/api/") and response.is_json and not asked:
        response.set_data(str(response.get_json()))
    return response


def _read_envelope():
    try:
        envelope = json.loads(gzip.decompress(request.get_data()))
    except (OSError, EOFError, ValueError):
        flask.abort(400, "The body must be gzipped JSON")
    if request.content_type != "application/json":
        flask.abort(400, "Content-Type must be application/json")
    if not isinstance(envelope, dict) or "command_name" not in envelope:
        flask.abort(400, "command_name is missing")
    for field, value in envelope.items():
        if type(value) is not ENVELOPE.get(field):
            flask.abort(400, f"{field} is unknown or of the wrong type")
    return envelope


def _read_argument(name, kind):
    body = request.get_json()
    if not isinstance(body, dict) or set(body) != {name} or type(body[name]) is not kind:
        flask.abort(400, f"The body must hold only {name}, of type {kind.__name__}")
    return body[name]
