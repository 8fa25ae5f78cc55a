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
import subprocess
from typing import NamedTuple

from airflow_hpc_provider.testing import SlurmCluster
from airflow_hpc_provider.testing._daemon import find_programs, is_listening, reserve_port
from airflow_hpc_provider.testing._sshd import Sshd
from tests.rigs.faults import Faults
from tests.rigs.waiting import wait_for

WRAPPED = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr")
ACCOUNTING_PROGRAMS = {
    "slurmdbd": "slurmdbd",
    "mariadbd": "mariadb-server",
    "mariadb-install-db": "mariadb-server",
}


class QueuedJob(NamedTuple):
    id: str  # "12", or "12_3" for an array's element
    state: str
    name: str


class SlurmRig(SlurmCluster):
    """A `SlurmCluster` whose commands, when run over its sshd, go through `self.faults`.

    `run()` bypasses the wrappers, so a test's own looks are neither counted nor broken.

    accounting: also run slurmdbd and MariaDB, with association and QOS limits enforced.
    config: slurm.conf lines; each replaces ours for the same key, or adds a partition.
    sshd_options: for `Sshd`, such as `shell="tcsh"`, `sftp=False`, `env={...}` or `path=[...]`.

    Once entered it has `folder`, `work_dir`, `faults`, `sshd` (for `port`, `home`, `stop()`, `start()`,
    `drop_sessions()`), and `env`: the variables that reach this cluster, through the wrappers, without SSH.
    """

    def __init__(self, *, accounting=False, config=(), **sshd_options):
        self.accounting = accounting
        self._config = list(config)
        self._sshd_options = sshd_options
        self._logins_before = 0
        self._capped = False

    @property
    def folder(self):
        return self._folder

    @property
    def work_dir(self):
        return self._folder / "work"

    @property
    def sshd(self):
        return self._sshd

    @property
    def env(self):
        return {"SLURM_CONF": self._env["SLURM_CONF"], "PATH": f"{self.faults.bin}:{self._env['PATH']}"}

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

    def cap_submissions(self, limit, on="association"):
        """Refuse jobs beyond `limit` live ones, by the "association" or the "qos". Needs accounting."""
        which = {"association": ["user", self._user], "qos": ["qos", "normal"]}[on]
        key = {"association": "MaxSubmitJobs", "qos": "MaxSubmitJobsPerUser"}[on]
        self._capped = True
        self.run("sacctmgr", "--immediate", "modify", *which, "set", f"{key}={limit}")
        # The controller hears of the change a moment later.
        shown = {"association": "MaxSubmitJobs=", "qos": "MaxSubmitJobsPU="}[on]
        flags = {"association": "flags=assoc", "qos": "flags=qos"}[on]

        def learnt():
            # It shows a QOS's limit only for users who have come up against it.
            with contextlib.suppress(subprocess.CalledProcessError):
                self.run("sbatch", "--test-only", "--wrap=true")
            return f"{shown}{limit}(" in self.run("scontrol", "show", "assoc_mgr", flags)

        wait_for(lambda: limit < 0 or learnt(), message="the controller to learn the cap")

    def lift_cap(self):
        if self._capped:
            for on in ("association", "qos"):
                self.cap_submissions(-1, on)
            self._capped = False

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
        self._logins_before = self._sshd.logins()

    def _make_sshd(self):
        self.faults = Faults(self._folder / "faults", {name: self._bin / name for name in WRAPPED})
        options = dict(self._sshd_options)
        path = [*options.pop("path", ()), self.faults.bin, self._bin]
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

    def _configure(self):
        self._accounting_port = reserve_port(self._stack)
        super()._configure()
        if self.accounting:
            self._programs |= find_programs(ACCOUNTING_PROGRAMS)
            self._start_database()
            self._start_accounting()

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
        self.run("sacctmgr", "--immediate", "add", "cluster", "throwaway")
        self.run("sacctmgr", "--immediate", "add", "account", "science")
        self.run("sacctmgr", "--immediate", "add", "user", self._user, "account=science")


def _key(line):
    first = line.split()[0]
    return first if first.startswith(("PartitionName=", "NodeName=")) else first.partition("=")[0]
