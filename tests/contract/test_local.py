import contextlib
import sys

import psutil
import pytest

from airflow_hpc_provider.hooks.local import LocalHook
from tests.contract.suite import Contract, Site
from tests.rigs.faults import Faults


class LocalSite(Site):
    hook_class = LocalHook
    impossible = {"gpus": 1}

    def __init__(self, folder):
        self.work_dir = folder / "work"
        self.faults = Faults(folder / "faults", {"python3": sys.executable})

    def connection(self, **extras):
        commands = {"python3": str(self.faults.bin / "python3")}
        return {
            "conn_type": "local",
            "extra": {"work_dir": str(self.work_dir), "cpus": 8, "commands": commands, **extras},
        }

    def live_jobs(self):
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if str(self.work_dir) in " ".join(process.info["cmdline"] or ())
        ]

    def lose_next_reply(self):
        self.faults.lose_reply("python3", times=1)

    def refuse_next(self):
        self.faults.fail("python3", "no such user", times=1)

    def break_status(self, garbage):
        (self.faults.garbage if garbage else self.faults.fail)("python3", times=None)

    def mend(self):
        self.faults.lift()

    def kill_from_outside(self):
        for process in self.live_jobs():
            if any(word.endswith("wrapper.sh") for word in process.info["cmdline"]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    for member in [process, *process.children(recursive=True)]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.terminate()


class TestLocal(Contract):
    @pytest.fixture
    def site(self, tmp_path):
        site = LocalSite(tmp_path)
        yield site
        site.kill_from_outside()
