"""A cluster, the two links to it, and the processes in which the tools run."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import packages
from tests.rigs.link import Link
from tests.rigs.slurm import SlurmRig

_PATIENCE = 400
_IN_THEIR_OWN_ENVIRONMENT = ("with_submitit", "with_psij", "with_dpdispatcher")


class ToolFailed(Exception):
    pass


class Timed(NamedTuple):
    seconds: float
    value: Any


class Arena(NamedTuple):
    cluster: SlurmRig
    #: Connections, by the name of their link.
    sites: dict[str, dict[str, Any]]

    @contextlib.contextmanager
    def tool(self, name):
        """Gives `call(function, *arguments) -> Timed`, in a process and a home that end with the block."""
        python = packages.peers_python() if name in _IN_THEIR_OWN_ENVIRONMENT else sys.executable
        home = Path(tempfile.mkdtemp(dir=self.cluster.folder))
        env = {**os.environ, "HOME": str(home), "TMPDIR": str(home), "PYTHONPATH": str(packages.ROOT)}
        env |= {"SLURM_CONF": self.cluster.env["SLURM_CONF"], "PATH": f"{self.cluster.bin}:{env['PATH']}"}
        command = [python, "-m", "benchmarks.contestants", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            (home / "log").open("w") as log,
            subprocess.Popen(command, env=env, cwd=home, stderr=log, **pipes) as child,
        ):

            def call(function, *arguments):
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps([function, arguments]), file=child.stdin, flush=True)
                if select.select([child.stdout], [], [], _PATIENCE)[0] and (line := child.stdout.readline()):
                    return Timed(**json.loads(line))
                raise ToolFailed(f"{name}.{function} gave no answer:\n{(home / 'log').read_text()[-3000:]}")

            try:
                yield call
            finally:
                child.kill()


@contextlib.contextmanager
def arena(*, accounting=False, wrapped=False):
    """Unless `wrapped`, Slurm's commands run without the rig's wrappers, which would pad every tool's time."""
    with SlurmRig(accounting=accounting, wrapped=wrapped) as cluster, Link(cluster.sshd.port, delay=0.03) as link:
        site = cluster.connection()
        yield Arena(cluster, {"loopback": site, "30 ms": {**site, "port": link.port}})


def in_own_network(contestant, *arguments):
    """The seconds that it prints, or None. Its servers may listen on every interface, so there is only loopback."""
    python = packages.peers_python()
    words = [python, "-m", f"benchmarks.contestants.{contestant}", *map(str, arguments)]
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    env = {**os.environ, "PATH": f"{python.parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = str(packages.ROOT)
    done = subprocess.run([*alone, *words], cwd=packages.ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        return print(f"{contestant} failed: {done.stderr[-1000:]}", file=sys.stderr)
    return float(done.stdout.split()[-1])
