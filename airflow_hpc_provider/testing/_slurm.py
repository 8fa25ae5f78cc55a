"""A real two-node Slurm, run by the current user from a temporary folder."""

import os
import pwd
import shlex
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from airflow_hpc_provider.testing import _sshd
from airflow_hpc_provider.testing._daemon import LOOPBACK, Daemon, Throwaway, find_programs, is_listening, reserve_port

_SLURM = dict.fromkeys(["slurmctld", "slurmd", "slurmstepd", "sbatch"], "slurm-wlm")
_NODES = ("node1", "node2")
_GPUS = 4


class SlurmCluster(Throwaway):
    """A throwaway Slurm behind an sshd on loopback. Needs Linux, but not root.

    ::

        with SlurmCluster() as cluster:
            os.environ["AIRFLOW_CONN_CLUSTER"] = json.dumps(cluster.connection())
            dag.test()
            print(cluster.run("squeue", "--states=all"))

    Each of its two nodes claims 64 CPUs, 512 GB and 4 GPUs, whatever the machine has. A job gets 4 GB a CPU
    unless it asks, and is killed if it uses more. The partitions are ``batch`` (the default), ``gpu``
    and ``down``, where jobs stay queued; each allows 7 days. There is no accounting.

    Jobs run on this machine, as you. Leaving the block kills them and removes the cluster's files.
    Slurm's own daemons listen on the address of this machine's host name, which is usually loopback,
    and accept only this cluster's private key.

    Entering raises ``FileNotFoundError``, naming what to install, if Slurm, MUNGE or sshd is missing.

    :param release: the folder of another Slurm than the one on the ``PATH``, with ``bin`` and perhaps ``sbin``.
    :param rest: also run slurmrestd on loopback, and make ``connection()`` use it. Needs Slurm 22.05 or later, with
        its JWT plugin; with 26.05, also root.
    """

    _name = "throwaway"
    _release: Path | None = None
    _rest = _has_accounting = False

    def __init__(self, release: str | Path | None = None, *, rest: bool = False) -> None:
        self._release = None if release is None else Path(release).resolve()
        self._rest = rest

    def _open(self) -> None:
        self._programs = find_programs(_SLURM, self._release) | find_programs({"munged": "munge", **_sshd.PROGRAMS})
        if self._rest:
            self._programs |= find_programs({"slurmrestd": "slurmrestd slurm-wlm-jwt-plugin"}, self._release)
        self._user = pwd.getpwuid(os.getuid()).pw_name
        self._address = _own_address()
        # Not under TMPDIR: the path of a Unix socket must fit in 108 bytes.
        temporary = tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")
        self._folder = Path(self._stack.enter_context(temporary))
        self._bin = Path(self._programs["sbatch"]).parent
        self._env = {
            "SLURM_CONF": str(self._folder / "slurm.conf"),
            "PATH": f"{self._bin}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self._folder),
        }
        self._controller_port = reserve_port(self._stack)
        self._start_munge()
        self._configure()
        self._start_controller()
        self._nodes = {name: self._start_node(name) for name in _NODES}
        self._sshd = self._stack.enter_context(self._make_sshd())
        if self._rest:
            self._rest_port = reserve_port(self._stack)
            self._start_rest()
        for name in _NODES:
            self._await_node(name)

    def connection(self, **extras: Any) -> dict[str, Any]:
        """An Airflow connection to the cluster, ready for ``json.dumps``. ``extras`` join its extras."""
        ours = {"work_dir": str(self._folder / "work")}
        if self._rest:
            ours["rest_url"] = f"http://{LOOPBACK}:{self._rest_port}"
            ours["token_command"] = shlex.join(
                ["env", f"SLURM_CONF={self._env['SLURM_CONF']}", str(self._bin / "scontrol"), "token"]
            )
        return self._sshd.connection("slurm", **{**ours, **extras})

    def run(self, command: str, *arguments: str | Path) -> str:
        """Run a Slurm command, such as ``run("squeue", "-h")``, and return what it printed.

        Raises ``subprocess.CalledProcessError`` if it fails.
        """
        try:
            return subprocess.run(
                [command, *arguments],
                env=self._env,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                check=True,
            ).stdout
        except subprocess.CalledProcessError as error:
            error.add_note(error.stderr)
            raise

    def _spawn(self, program: str, *arguments: str, **env: str) -> Daemon:
        log = self._folder / f"{program}.log"
        daemon = Daemon([self._programs[program], *arguments], env=self._env | env, log=log)
        self._stack.callback(daemon.close)
        return daemon

    def _start_munge(self) -> None:
        key = self._folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o400)
        self._munge_socket = self._folder / "munge.socket"
        self._spawn(
            "munged",
            "--foreground",
            "--force",
            f"--key-file={key}",
            f"--socket={self._munge_socket}",
            f"--pid-file={self._folder}/munged.pid",
            f"--seed-file={self._folder}/munged.seed",
        ).wait_until(self._munge_socket.exists)

    def _start_controller(self) -> None:
        self._controller = self._spawn("slurmctld", "-D")
        self._controller.wait_until(lambda: is_listening(self._controller_port, self._address))

    def _start_node(self, name: str) -> Daemon:
        return self._spawn("slurmd", "-D", "-N", name, "-d", self._programs["slurmstepd"])

    def _start_rest(self) -> None:
        """It has no credentials of its own, and acts with each request's token."""
        arguments, env = ["-a", "rest_auth/jwt", f"{LOOPBACK}:{self._rest_port}"], {"SLURM_JWT": "daemon"}
        if not self._has_accounting:
            # Left to choose, it loads the plugin for accounting, and exits if there is none.
            arguments = ["-s", "v0.0.38" if self._major < 24 else "slurmctld", *arguments]
        # Containers forbid the unsharing.
        security = ["disable_unshare_sysv", "disable_unshare_files"]
        folders = [self._release, *self._release.parents] if self._release else []
        if os.getuid() == 0 and all(folder.stat().st_mode & stat.S_IXOTH for folder in folders):
            nobody = pwd.getpwnam("nobody")
            arguments = ["-u", str(nobody.pw_uid), "-g", str(nobody.pw_gid), *arguments]
            # The cluster's own folder is closed to others.
            public = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="slurmrestd-", dir="/tmp")))
            env["SLURM_CONF"] = shutil.copy(self._env["SLURM_CONF"], str(public))
            for path in (public, *public.iterdir()):
                path.chmod(0o755)
        else:
            # Slurm's switch for development: there is no other account that could run it.
            security.append("disable_user_check")
        self._restd = self._spawn("slurmrestd", *arguments, **env, SLURMRESTD_SECURITY=",".join(security))
        self._restd.wait_until(lambda: is_listening(self._rest_port))

    def _await_node(self, name: str) -> None:
        self._nodes[name].wait_until(lambda: self.run("sinfo", "--local", "-hn", name, "-o%t").strip() == "idle")

    def _make_sshd(self) -> _sshd.Sshd:
        return _sshd.Sshd(path=[self._bin], env={"SLURM_CONF": self._env["SLURM_CONF"]}, parent=self._folder)

    def _configure(self) -> None:
        for name in ("state", *_NODES):
            (self._folder / name).mkdir()
        # Slurm wants a device file for each GPU.
        for index in range(_GPUS):
            (self._folder / f"gpu{index}").symlink_to(os.devnull)
        (self._folder / "gres.conf").write_text(f"Name=gpu File={self._folder}/gpu[0-{_GPUS - 1}]\n")
        (self._folder / "jwt.key").touch(mode=0o600)
        (self._folder / "jwt.key").write_bytes(os.urandom(32))
        # Without its own file, Slurm would load the site's plugins.
        (self._folder / "plugstack.conf").touch()
        (self._folder / "slurm.conf").write_text("\n".join(self._configuration()) + "\n")
        # Left to choose, slurmd needs cgroups mounted, and with version 2 needs systemd's help. Before
        # Slurm 24 they cannot be disabled, but the plugin for version 1 asks for nothing until it is used.
        self._major = release = int(self.run("sbatch", "--version").split()[1].partition(".")[0])
        plugin = "disabled" if release >= 24 else "cgroup/v1"
        (self._folder / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\n" if release > 20 else "")

    def _plugin_setting(self) -> list[str]:
        """A release that was unpacked, not installed, is not where its plugins were built to be."""
        return [f"PluginDir={folder}" for folder in self._release.glob("plugins")] if self._release else []

    def _token_settings(self) -> list[str]:
        return ["AuthAltTypes=auth/jwt", f"AuthAltParameters=jwt_key={self._folder}/jwt.key"] if self._rest else []

    def _configuration(self) -> list[str]:
        host = socket.gethostname().partition(".")[0]
        return [
            f"ClusterName={self._name}",
            *self._plugin_setting(),
            f"SlurmctldHost={host}({self._address})",
            f"SlurmctldPort={self._controller_port}",
            "CommunicationParameters=NoInAddrAny,NoCtldInAddrAny",
            f"SlurmUser={self._user}",
            f"SlurmdUser={self._user}",
            "AuthType=auth/munge",
            f"AuthInfo=socket={self._munge_socket}",
            *self._token_settings(),
            f"StateSaveLocation={self._folder}/state",
            f"SlurmdSpoolDir={self._folder}/%n",
            f"SlurmctldPidFile={self._folder}/slurmctld.pid",
            f"SlurmdPidFile={self._folder}/%n.pid",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/none",
            "MpiDefault=none",
            "MailProg=/bin/true",
            "SlurmdParameters=config_overrides",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU_Memory",
            "DefMemPerCPU=4096",
            "JobAcctGatherType=jobacct_gather/linux",
            "JobAcctGatherParams=OverMemoryKill",
            "JobAcctGatherFrequency=task=1",
            "SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=2",
            "EnforcePartLimits=ALL",
            "MaxJobCount=200000",
            "KillWait=2",
            "ReturnToService=2",
            "GresTypes=gpu",
            f"NodeName=DEFAULT CPUs=64 RealMemory=524288 Gres=gpu:{_GPUS}",
            *(
                f"NodeName={name} NodeHostname={host} NodeAddr={self._address} Port={reserve_port(self._stack)}"
                for name in _NODES
            ),
            "PartitionName=batch Nodes=ALL MaxTime=7-0 Default=YES",
            "PartitionName=gpu Nodes=ALL MaxTime=7-0",
            "PartitionName=down Nodes=ALL MaxTime=7-0 State=DOWN",
        ]


def _own_address() -> str:
    # Slurm listens either on every interface or on the host name's address; it cannot be told another.
    name = socket.gethostname()
    try:
        return socket.gethostbyname(name)
    except socket.gaierror as error:
        raise RuntimeError(
            f"Slurm needs this machine's name to resolve. Add the line '127.0.0.1 {name}' to /etc/hosts."
        ) from error
