"""What a test holds. It imports no iDDS or PanDA library: those run in the processes that it starts."""

import json
import os
import secrets
import shutil
import subprocess
import tarfile
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import jwt

from .authority import DAY, Authority

HERE = Path(__file__).resolve().parent
VENV = HERE.parents[2] / ".venv-idds"


class PandaGrid:
    """PanDA at `url`, over TLS that `ca_file` or `ca_dir` verifies. Share one, and `reset()` between tests.

    Keyword arguments are those of `configure`.
    """

    vo = "testvo"

    def __init__(self, **settings):
        self._settings = settings
        self._lock = threading.Lock()
        self._authority = Authority()
        self._signing_key = secrets.token_hex(32)
        self._server = None

    def __enter__(self):
        subprocess.run(["bash", HERE / "setup.sh"], check=True)
        self.folder = Path(tempfile.mkdtemp(prefix="panda-grid-"))
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._server is not None:
            try:
                self._server.communicate("null\n", timeout=60)
            except subprocess.TimeoutExpired:
                self._server.kill()
                self._server.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self):
        self.ca_dir = self.folder / "certificates"
        self.ca_file = self._authority.write_trust(self.ca_dir)
        self._authority.write_host(self.folder / "host.pem")
        with (self.folder / "server.log").open("w") as log:
            self._server = subprocess.Popen(
                [VENV / "bin/python", "-m", "server"],
                cwd=HERE,
                env={"PATH": f"{VENV / 'bin'}:{os.defpath}", "HOME": str(self.folder), "LANG": "C.UTF-8"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        urls = self._exchange({"folder": str(self.folder), "ca_file": str(self.ca_file), "key": self._signing_key})
        self.origin, self.idds_url = urls["origin"], urls["idds_url"]
        self.url = f"{self.origin}/server/panda"
        self.configure(**self._settings)

    def _exchange(self, message):
        with self._lock:
            print(json.dumps(message), file=self._server.stdin, flush=True)
            line = self._server.stdout.readline()
        if not line:
            raise RuntimeError(f"The grid's server died:\n{self.server_log()[-4000:]}")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def _ask(self, operation, **arguments):
        return self._exchange([operation, arguments])

    # Credentials. Any user name will do.

    def token(self, user="alice", *, vo=None, lifetime=DAY):
        """An OIDC token that is good for one VO. A negative lifetime gives an expired one."""
        claims = {"sub": user, "name": user, "aud": vo or self.vo, "exp": int(time.time() + lifetime)}
        return jwt.encode(claims, self._signing_key, "HS256")

    def proxy(self, user="alice", *, lifetime=DAY, trusted=True):
        """The path of a new X.509 proxy: its certificate, its key, and the user's certificate."""
        authority = self._authority if trusted else Authority()
        return authority.write_proxy(self.folder / f"x509up_{secrets.token_hex(4)}", user, lifetime)

    def client_env(self, user="alice", *, auth="oidc"):
        """The whole environment of a process that uses the real client; `auth` is "oidc" or "x509"."""
        credentials = (
            {"PANDA_AUTH": "oidc", "PANDA_AUTH_VO": self.vo, "PANDA_AUTH_ID_TOKEN": self.token(user)}
            if auth == "oidc"
            else {"X509_USER_PROXY": str(self.proxy(user))}
        )
        return {
            "HOME": tempfile.mkdtemp(dir=self.folder, prefix="home-"),
            **dict.fromkeys(["PANDA_URL", "PANDA_URL_SSL", "PANDACACHE_URL"], self.url),
            "PANDA_BEHIND_REAL_LB": "true",
            "X509_CERT_DIR": str(self.ca_dir),
            "IDDS_HOST": self.idds_url,
            **credentials,
        }

    # What has happened since the last reset.

    def requests(self):
        """Dicts of request_id, name, user, commands (the aborts and closes received) and workflow options."""
        return self._ask("requests")

    def works(self):
        """A dict for each work: see `Task.describe` in server/agents.py."""
        return self._ask("works")

    def live_jobs(self):
        """The names of the works that are waiting or running, whatever status iDDS shows for them."""
        return [work["name"] for work in self.works() if work["live"]]

    def calls(self, *, caller="client", user=None):
        """Calls received, by relay command or by endpoint (`upload`, `download`, `task/kill` and so on).

        The caller is "client", "job" for the jobs' own calls, or "rejected" for bad credentials.
        """
        return Counter(command for command, by, name in self._ask("calls") if by == caller and user in (None, name))

    def sandbox(self, work):
        """The files that a work's sandbox holds, as {path: bytes}."""
        (path,) = self.folder.glob(f"cache/**/{work['sandbox']}")
        with tarfile.open(path) as archive:
            return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}

    def job_log(self, work):
        """What a work's attempts have printed."""
        return "".join(Path(job["log"]).read_text(errors="replace") for job in work["jobs"])

    def server_log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def wait(self, condition, timeout=120):
        """Return the first true value of `condition()`."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            if time.monotonic() > deadline:
                states = [(work["name"], work["status"], work["task_status"]) for work in self.works()]
                raise TimeoutError(f"Still waiting after {timeout} s. The works: {states}")
            time.sleep(0.05)
        return value

    # Steering.

    def configure(self, **settings):
        """Change how the site behaves: see `Settings` in server/settings.py."""
        self._ask("configure", **settings)

    def hold(self, at="panda"):
        """Start no more jobs. At "panda" works get a workload id and wait; at "idds" they stay New."""
        self.configure(hold=at)

    def release(self):
        self.configure(hold=None)

    def force(self, status, *, name="", run=False):
        """Give `status` to the works, live or yet to come, whose names contain `name`.

        With `run` they run first, and publish their results. Without, they stop or never start. A word
        that iDDS does not know is shown as it is. "Missing" deletes the work's row.
        """
        self._ask("force", status=status, name=name, run=run)

    def fault(self, command, kind, *, times=1, after=0, caller="client"):
        """Spoil `times` calls (None: until lifted) of a command or of "*", once `after` have gone through.

        The kinds are listed in server/faults.py.
        """
        self._ask("fault", command=command, kind=kind, times=times, after=after, caller=caller)

    def age_cache(self, days):
        """Let time pass for the sandboxes. One that has not been touched for seven days is dropped."""
        self._ask("age_cache", days=days)

    def lift(self):
        """Disarm all faults. Hanging calls are dropped, and late ones have taken effect on return."""
        self._ask("lift")

    def reset(self):
        """Kill all jobs, drop faults and forced statuses, restore the settings and forget the records."""
        self._ask("reset")
        self.configure(**self._settings)
