"""The dialect that docs/adding-a-scheduler.md offers to copy, against the real Task Spooler."""

import re
import shutil
import subprocess
import tempfile

import pytest

from tests.contract.suite import Contract, Site
from tests.docs.spooler import SpoolerHook
from tests.rigs.faults import Faults


class SpoolerSite(Site):
    hook_class = SpoolerHook
    impossible = {"gpus": 1}

    def __init__(self, folder):
        self.folder = folder
        self.real = shutil.which("tsp")
        assert self.real, "Install Debian's task-spooler"
        self.env = {"TS_SOCKET": f"{folder}/socket", "TMPDIR": folder, "TS_SLOTS": "8"}
        self.faults = Faults(f"{folder}/faults", {"tsp": self.real})
        self.tsp("-l")

    def tsp(self, *arguments):
        return subprocess.run([self.real, *arguments], env=self.env, stdout=subprocess.PIPE, text=True).stdout

    def connection(self, **extras):
        setup = f"export TS_SOCKET={self.env['TS_SOCKET']} TMPDIR={self.folder} PATH={self.faults.bin}:$PATH"
        return {"conn_type": "spooler", "extra": {"work_dir": f"{self.folder}/work", "login_setup": setup, **extras}}

    def live_jobs(self):
        return re.findall(r"^(\d+) +(?:queued|running)", self.tsp("-l"), re.MULTILINE)

    def lose_next_reply(self):
        self.faults.lose_reply("tsp", times=1, matching="-L")

    def refuse_next(self):
        self.faults.fail("tsp", "Wrong option", times=1, matching="-L")

    def break_status(self, garbage):
        (self.faults.garbage if garbage else self.faults.fail)("tsp", times=None)

    def mend(self):
        self.faults.lift()

    def kill_from_outside(self):
        for job in self.live_jobs():
            self.tsp("-k", job)


class TestWorkedDialect(Contract):
    @pytest.fixture
    def site(self):
        # A socket's path must be short.
        with tempfile.TemporaryDirectory(prefix="tsp-", ignore_cleanup_errors=True) as folder:
            site = SpoolerSite(folder)
            yield site
            site.mend()
            site.kill_from_outside()
            site.tsp("-K")
