"""The throwaway Slurm, with accounting, counting and faults.

with SlurmRig(accounting=True, config=["MinJobAge=2", "MaxArraySize=11"]) as cluster:
    cluster.faults.lose_reply("sbatch")         # see faults.py
    ...                                         # the code under test, on cluster.connection()
    assert len(cluster.faults.calls("sbatch")) == 1
    assert cluster.logins() == 1
    assert cluster.live_jobs() == []
    cluster.reset()                             # ready for the next test
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from airflow_hpc_provider.testing import SlurmCluster
from airflow_hpc_provider.testing._daemon import find_programs, is_listening, reserve_port
from airflow_hpc_provider.testing._sshd import Sshd
from tests.rigs.faults import Faults
from tests.rigs.rest_proxy import RestProxy
from tests.rigs.waiting import wait_for

WRAPPED = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr")
DATABASE_PROGRAMS = dict.fromkeys(["mariadbd", "mariadb-install-db"], "mariadb-server")
# Debian 12's own is installed. scripts/setup-slurm.sh unpacks the others.
INSTALLED = "22.05"
RELEASE = os.environ.get("HPC_SLURM", "24.11")
NEEDS_REST = pytest.mark.skipif(RELEASE == "20.11", reason="the REST API is used from 22.05 on")
# What sacctmgr modifies, its name, the limit, and what scontrol calls that.
CAPS = {
    "association": ("user", None, "MaxSubmitJobs", "MaxSubmitJobs"),
    "qos": ("qos", "normal", "MaxSubmitJobsPerUser", "MaxSubmitJobsPU"),
    "group": ("account", "science", "GrpSubmitJobs", "GrpSubmitJobs"),
}


class QueuedJob(NamedTuple):
    id: str  # "12", or "12_3" for an array's element
    state: str
    name: str


class SlurmRig(SlurmCluster):
    """A `SlurmCluster` whose commands, when run over its sshd, go through `self.faults`.

    `run()` bypasses the wrappers, so a test's own looks are neither counted nor broken.

    release: such as "20.11"; by default the variable HPC_SLURM, or 24.11.
    accounting: also run slurmdbd and MariaDB, with association and QOS limits enforced.
    rest: also run slurmrestd, which `connection()` then reaches through `self.proxy`; see rest_proxy.py.
    config: slurm.conf lines; each replaces ours for the same key, or adds a partition.
    files: texts to put beside slurm.conf, by name, such as job_submit.lua.
    beside: a running rig with accounting, whose database and key this one shares, as the cluster "sibling".
    sshd_options: for `Sshd`, such as `shell="tcsh"`, `sftp=False`, `env={...}` or `path=[...]`; and
    `wrapped=False`, which leaves the wrappers out.

    Once entered it has `folder`, `work_dir`, `faults`, `sshd` (for `port`, `home`, `stop()`, `start()`,
    `drop_sessions()`), and `env`: the variables that reach this cluster, through the wrappers, without SSH.
    """

    def __init__(
        self, *, release=RELEASE, accounting=False, rest=False, config=(), files=None, beside=None, **sshd_options
    ):
        folder = None if release == INSTALLED else Path(__file__).parents[2] / ".venv-slurm" / release
        super().__init__(folder, rest=rest)
        self.release = release
        self.accounting = self._has_accounting = accounting or beside is not None
        self._files = files or {}
        self._beside = beside
        if beside:
            self._name = "sibling"
        self._config = list(config)
        self._sshd_options = sshd_options
        self._logins_before = 0
        self._capped = set()

    @property
    def folder(self):
        return self._folder

    @property
    def work_dir(self):
        return self._folder / "work"

    @property
    def bin(self):
        """The folder of this release's own commands."""
        return self._bin

    @property
    def sshd(self):
        return self._sshd

    @property
    def env(self):
        return {"SLURM_CONF": self._env["SLURM_CONF"], "PATH": f"{self.faults.bin}:{self._env['PATH']}"}

    def connection(self, **extras):
        return super().connection(**({"rest_url": self.proxy.url} if self._rest else {}) | extras)

    def token(self, *arguments):
        """As `scontrol token` prints it."""
        return self.run("scontrol", "token", *arguments)

    def logins(self):
        """SSH logins since the last `reset()`."""
        return self._sshd.logins() - self._logins_before

    def live_jobs(self):
        """The jobs and array elements that are queued, running or still being ended."""
        rows = self.run("squeue", "--noheader", "--array", "--format=%i|%T|%j").splitlines()
        return [QueuedJob(*row.split("|", 2)) for row in rows]

    def stop_controller(self):
        """Stop slurmctld. Jobs run on; commands fail after about `MessageTimeout` (10 s)."""
        self._controller.terminate()
        self._controller.close()

    def start_controller(self):
        """Start slurmctld from its saved state, unless it is running."""
        if not self._controller.is_alive():
            self._start_controller()
            self.run("squeue")

    def forget_jobs(self):
        """Restart the controller without its state, so that it gives out the same ids again."""
        self.stop_controller()
        shutil.rmtree(self._folder / "state")
        self.start_controller()

    def kill_node(self, name):
        """End a node and all that runs on it, as a power cut would."""
        self._nodes[name].close()

    def federate(self):
        """Join this cluster and the one that it is beside."""
        self.run("sacctmgr", "--immediate", "add", "federation", "both", "clusters=throwaway,sibling")
        for rig in (self, self._beside):
            wait_for(lambda: rig.run("scontrol", "show", "federation").count("PersistConnSend/Recv:Yes/Yes") == 1)  # noqa: B023

    def cap_submissions(self, limit, on="association"):
        """Refuse jobs beyond `limit` live ones, by one of `CAPS`. Needs accounting."""
        kind, name, key, shown = CAPS[on]
        which = [kind, name or self._user]
        self._capped.add(on)
        self.run("sacctmgr", "--immediate", "modify", *which, "set", f"{key}={limit}")
        # The controller hears of the change a moment later.
        flags = "flags=qos" if kind == "qos" else "flags=assoc"

        def learnt():
            # It shows a QOS's limit only for users who have come up against it.
            with contextlib.suppress(subprocess.CalledProcessError):
                self.run("sbatch", "--test-only", "--wrap=true")
            return f"{shown}={limit}(" in self.run("scontrol", "show", "assoc_mgr", flags)

        wait_for(lambda: limit < 0 or learnt(), message="the controller to learn the cap")

    def lift_cap(self):
        for on in list(self._capped):
            self.cap_submissions(-1, on)
        self._capped.clear()

    def reset(self):
        """Undo every fault, cap and outage, cancel all jobs, and count from zero."""
        self.faults.lift()
        self._sshd.start()
        self.start_controller()
        self.lift_cap()

        def emptied():
            self.run("scancel", f"--user={self._user}")
            return not self.live_jobs()

        wait_for(emptied, message=lambda: f"an empty queue, not {self.live_jobs()}")
        self.faults.reset()
        if self._rest:
            self.proxy.reset()
        self._logins_before = self._sshd.logins()

    def _start_rest(self):
        super()._start_rest()
        self.proxy = self._stack.enter_context(RestProxy(self._rest_port))

    def _make_sshd(self):
        self.faults = Faults(self._folder / "faults", {name: self._bin / name for name in WRAPPED})
        options = dict(self._sshd_options)
        path = [*options.pop("path", ()), *([self.faults.bin] if options.pop("wrapped", True) else []), self._bin]
        env = {"SLURM_CONF": self._env["SLURM_CONF"], **options.pop("env", {})}
        return Sshd(path=path, env=env, parent=self._folder, **options)

    def _configuration(self):
        lines = super()._configuration()
        if self.accounting:
            lines += [
                "AccountingStorageType=accounting_storage/slurmdbd",
                f"AccountingStorageHost={self._address}",
                f"AccountingStoragePort={self._accounting_port}",
                f"AccountingStoragePass={self._munge_socket}",
                "AccountingStorageEnforce=associations,limits,qos",
                "AccountingStorageTRES=gres/gpu",
            ]
        # Every command would warn about a key that appears twice.
        return list({_key(line): line for line in lines + self._config}.values())

    def _start_munge(self):
        if self._beside:
            self._munge_socket = self._beside._munge_socket
        else:
            super()._start_munge()

    def _configure(self):
        self._accounting_port = self._beside._accounting_port if self._beside else reserve_port(self._stack)
        super()._configure()
        for name, text in self._files.items():
            (self._folder / name).write_text(text)
        if self.accounting and not self._beside:
            self._programs |= find_programs(DATABASE_PROGRAMS) | find_programs({"slurmdbd": "slurmdbd"}, self._release)
            self._start_database()
            self._start_accounting()
        if self.accounting:
            here = f"cluster={self._name}"
            self.run("sacctmgr", "--immediate", "add", "cluster", self._name)
            self.run("sacctmgr", "--immediate", "add", "account", "science", here)
            self.run("sacctmgr", "--immediate", "add", "user", self._user, "account=science", here)
            self.run("sacctmgr", "--immediate", "modify", "user", self._user, here, "set", "defaultaccount=science")

    def _start_database(self):
        socket = self._folder / "mariadb.socket"
        options = [
            "--no-defaults",
            f"--datadir={self._folder}/database",
            f"--user={self._user}",
            f"--tmpdir={self._folder}",
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-flush-method=nosync",
            "--debug-no-sync",
        ]
        self.run(self._programs["mariadb-install-db"], *options, "--skip-test-db")
        private = ["--skip-networking", "--skip-grant-tables", f"--socket={socket}"]
        self._spawn("mariadbd", *options, *private).wait_until(socket.exists)
        # slurmdbd has no setting for the socket, but its client library reads this.
        self._env["MYSQL_UNIX_PORT"] = str(socket)

    def _start_accounting(self):
        lines = [
            *self._plugin_setting(),
            *self._token_settings(),
            "DbdHost=localhost",
            f"DbdAddr={self._address}",
            f"DbdPort={self._accounting_port}",
            "CommunicationParameters=NoInAddrAny",
            f"SlurmUser={self._user}",
            f"AuthInfo=socket={self._munge_socket}",
            f"PidFile={self._folder}/slurmdbd.pid",
            "StorageType=accounting_storage/mysql",
            "StorageHost=localhost",
            f"StorageUser={self._user}",
        ]
        file = self._folder / "slurmdbd.conf"
        file.write_text("\n".join(lines) + "\n")
        file.chmod(0o600)
        self._spawn("slurmdbd", "-D").wait_until(lambda: is_listening(self._accounting_port, self._address))


def _key(line):
    first = line.split()[0]
    return first if first.startswith(("PartitionName=", "NodeName=")) else first.partition("=")[0]
