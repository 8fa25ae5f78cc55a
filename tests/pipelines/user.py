"""Makes all that runs on the cluster run as a user who is not root, for whom a read-only file is read-only."""

import os
import shlex
import shutil
import subprocess
import sys

from tests.rigs.unprivileged import AS_ROOT, USER


def own(path):
    for each in (path, *path.rglob("*")):
        os.chown(each, USER.pw_uid, USER.pw_gid)


def become(folder):
    """The local transport finds its shell on the PATH. Gives a Python that the user may run."""
    folder.chmod(0o755)
    (home := folder / "home").mkdir()
    own(home)
    os.environ.update(HOME=str(home), SHELL="/bin/bash", USER=USER.pw_name, LOGNAME=USER.pw_name)
    if not AS_ROOT:
        return sys.executable
    (folder / "bin").mkdir(mode=0o755)
    drop = f"setpriv --reuid={USER.pw_uid} --regid={USER.pw_gid} --clear-groups"
    shell = folder / "bin/bash"
    shell.write_text(f'#!/bin/sh\nPATH=/usr/bin:/bin exec {drop} {shlex.quote(shutil.which("bash"))} "$@"\n')
    shell.chmod(0o755)
    os.environ["PATH"] = f"{shell.parent}:{os.environ['PATH']}"
    return next(each for each in (sys.executable, "/usr/bin/python3") if shell_run(f"{each} -V", home) == 0)


def shell_run(text, folder, **env):
    argv = ["bash", "-e", "-o", "pipefail", "-c", text]
    env = {"PATH": os.environ["PATH"], **{name: str(value) for name, value in env.items()}}
    return subprocess.run(argv, cwd=folder, env=env, capture_output=True).returncode
