"""A cluster whose user is not root, whose Python is 3.6 or the system's, and which knows only our own index."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from airflow_hpc_provider.hooks.local import LocalHook
from tests.contract.suite import FAST
from tests.environments.index import Index, conda_package, wheel
from tests.pipelines import user
from tests.rigs.unprivileged import AS_ROOT, USER

ROOT = Path(__file__).parents[2]
POLICY = {**FAST, "poll_interval": 0.3}
# Whichever channel an installer thinks of, it is ours.
_CHANNELS = {"CONDA_CHANNELS": "own", "CONDA_DEFAULT_CHANNELS": "usual", "CONDA_CHANNEL_ALIAS": "any"}


@pytest.fixture(scope="session")
def programs():
    """Where that user can reach them, wherever the checkout is."""
    with tempfile.TemporaryDirectory(prefix="environments-", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        for name, source in {"old": ROOT / ".venv-python", "conda": ROOT / ".venv-conda"}.items():
            copy = [source.resolve(), f"{folder}/{name}"]
            if subprocess.run(["cp", "-al", *copy], capture_output=True).returncode:
                subprocess.run(["cp", "-aT", "--remove-destination", *copy], check=True)
        for name, source in {
            "uv": Path(sys.executable).with_name("uv"),
            "micromamba": shutil.which("micromamba"),
        }.items():
            Path(folder, name).mkdir()
            shutil.copy(source, Path(folder, name))
        script = Path(folder, "conda/bin/conda")
        script.unlink()
        script.write_text(f'#!/bin/sh\nexec {folder}/conda/bin/python -m conda "$@"\n')
        script.chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def _wheels(programs):
    (site,) = (programs / "old/lib").glob("python3.6/site-packages")
    pip = {str(path.relative_to(site)): path.read_bytes() for path in (site / "pip").rglob("*.[pc]*[ym]")}
    native = f"manylinux_2_17_{platform.machine()}"
    return [
        *(wheel("alpha", version, ["beta", 'backport; python_version < "3.8"']) for version in ("1.0", "2.0")),
        *(wheel(name, "0.5") for name in ("beta", "backport")),
        wheel("native", "3.6", tag=f"cp36-cp36m-{native}"),
        wheel("native", "99", tag="cp{0}{1}-cp{0}{1}-".format(*sys.version_info) + native),
        wheel("pip", next(site.glob("pip-*-info")).name.split("-")[1].removesuffix(".dist"), files=pip),
    ]


@pytest.fixture
def index(_wheels):
    tool = {
        "bin/tool": "#!/bin/sh\necho tool $ACTIVATED $COLOUR\n",
        "etc/conda/activate.d/t.sh": "export ACTIVATED=yes",
    }
    with Index(_wheels, [conda_package("tool", "1.10", tool)]) as server:
        yield server


class Site:
    def __init__(self, folder, programs, index, make_hook):
        self.folder, self.programs, self.index, self._make_hook = folder, programs, index, make_hook
        self.home, self.work_dir = folder / "home", folder / "home/w"
        self.old_python = str(programs / "old/bin/python")

    def hook(self, *programs, index=None, **extra):
        """The cluster has the installers of `programs`, besides pip."""
        path = ":".join([*(f"{self.programs}/{each}" for each in programs), "/usr/bin:/bin"])
        index = index or self.index.url
        setup = f"export PATH={path} PIP_CONFIG_FILE=/dev/null PIP_RETRIES=1 PIP_INDEX_URL={index}"
        setup += f" UV_DEFAULT_INDEX={index} UV_HTTP_RETRIES=0 CONDA_NOTIFY_OUTDATED_CONDA=false"
        setup += "".join(f" {name}={self.index.channel}-{path}" for name, path in _CHANNELS.items())
        setup += " CONDA_NUMBER_CHANNEL_NOTICES=0"
        extra = {"work_dir": str(self.work_dir), "min_poll_interval": 0.1, "grace_period": 1, "cpus": 8, **extra}
        extra |= {"commands": {"python3": "/usr/bin/python3"}, "login_shell": False, "login_setup": setup}
        return self._make_hook(LocalHook, {"conn_type": "local", "extra": extra})

    def run(self, hook, policy=(), **job):
        (status,) = hook.run_stage("s", [job], POLICY | dict(policy)).job_statuses
        assert status.status == "completed", status
        return status

    def builds(self):
        return sorted(path.parent for path in self.work_dir.glob(".environments-*/*/*/ready"))

    def processes(self):
        """Those that work in our folders."""
        found = []
        for each in Path("/proc").glob("[0-9]*/cwd"):
            try:
                found += [int(each.parent.name)] * each.readlink().is_relative_to(self.work_dir)
            except OSError:
                continue
        return found


@pytest.fixture
def site(programs, index, make_hook, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "SHELL", "USER", "LOGNAME", "PATH"):
        monkeypatch.setenv(name, os.environ.get(name, ""))
    # The worker's own pip.
    for name in [each for each in os.environ if each.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    with tempfile.TemporaryDirectory(prefix="environments-", dir="/tmp") as folder:
        user.become(Path(folder))
        assert not AS_ROOT or Path(folder, "home").stat().st_uid == USER.pw_uid
        yield Site(Path(folder), programs, index, make_hook)
