"""The worker node, as the agents see it: each job gets a folder, iDDS's real wrapper and a pilot."""

import json
import os
import shlex
import socket
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import jwt

HERE = Path(__file__).parent
# iDDS takes results only from a request's owner and from its super users, so a site makes its pilots one.
PILOT = "pilot"
SCRIPTS = ("idds_parse_workflow_args", "run_workflow")


class Node:
    def __init__(self, folder, key):
        self._folder, self._key = folder / "jobs", key
        self._folder.mkdir()
        config = self._folder / "idds.cfg"
        config.write_text(f"[common]\nloglevel = INFO\n[rest]\nhost = {os.environ['IDDS_HOST']}\n")
        self._wrapper = self._folder / "run_workflow_wrapper"
        _build_wrapper(self._wrapper, config)
        # The runner polls for its own test message, by default every 10 s.
        self._env = os.environ | {"AYNC_RESULT_POLL_PERIOD": "0"}
        self._line, theirs = socket.socketpair()
        with theirs:
            self._pilots = subprocess.Popen(
                [sys.executable, "-m", "server.pilot"],
                stdin=theirs,
                env=self._env | {"IDDS_CONFIG": str(config)},
            )

    def run(self, job_id, command_line):
        home = self._folder / str(job_id)
        work = home / "work"
        work.mkdir(parents=True)
        (work / self._wrapper.name).symlink_to(self._wrapper)
        (home / "job.sh").write_text(f"./{self._wrapper.name} {command_line}\n")
        (home / "token").write_text(jwt.encode({"sub": PILOT, "aud": "pilots", "pilot": True}, self._key))
        (home / "log").touch()
        env = self._env | {
            "HOME": str(home),
            "PandaID": str(job_id),
            "PANDA_AUTH_DIR": str(home / "token"),
            "PANDA_AUTH_ORIGIN": "pilots",
        }
        (home / "job.json").write_text(json.dumps({"env": env}))
        ours, theirs = socket.socketpair()
        with theirs:
            ours.sendall(f"{home}\n".encode())
            socket.send_fds(self._line, [b"."], [theirs.fileno()])
        return Job(ours, home / "log")

    def stop(self):
        self._line.close()
        self._pilots.wait()


class Job:
    """The line to a pilot, which kills its job when the line closes: so no job outlives the server."""

    def __init__(self, line, log):
        self._line, self.log = line, log

    def kill(self):
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def wait(self):
        """Return the exit code once all of the job's processes are gone."""
        with self._line, self._line.makefile() as replies:
            return json.loads(replies.read() or "137")


def _build_wrapper(path, config):
    """iDDS's self-extracting wrapper, whose two Python scripts are started through the pilot."""
    path.write_bytes(Path(sys.prefix, "tools/workflow/make/zipheader").read_bytes() + b"\n")
    with zipfile.ZipFile(path, "a") as archive:
        archive.write(config, "etc/idds/idds.cfg.client.template")
        for script in SCRIPTS:
            launch = shlex.join([sys.executable, "-IS", str(HERE / "launch.py"), script])
            archive.writestr(f"bin/{script}", f'#!/bin/sh\nexec {launch} "$@"\n')
    path.chmod(0o755)
