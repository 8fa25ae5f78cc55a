"""The Apptainer that `make setup` installs, and a tiny image made without a network.

with SlurmRig(path=[apptainer.BIN], env=apptainer.ENV) as cluster:
    image = apptainer.tiny_image(tmp_path)      # a job in it finds /in-container, and no /usr/bin/dpkg
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

BIN = Path(__file__).parents[2] / ".venv-apptainer" / "bin"
# As root, Apptainer otherwise asks for every capability, which root in a sandbox does not have.
ENV = {"APPTAINER_USERNS": "1"}
PROGRAMS = ("sh", "bash", "env", "cat", "ls", "mkdir", "mv", "sleep")


def tiny_image(folder, programs=PROGRAMS):
    """Build `folder/tiny.sif` from this machine's `programs` and their libraries, and return its path."""
    root = Path(folder, "tiny")
    for name in ("usr/bin", "etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / name).mkdir(parents=True)
    for name in ("etc/passwd", "etc/group", "in-container"):
        (root / name).touch()
    (root / "bin").symlink_to("usr/bin")
    for program in programs:
        path = shutil.which(program, path=os.defpath)
        shutil.copy(path, root / "usr/bin" / Path(program).name)
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", path], text=True)):
            copy = root / library.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
    image = root.with_suffix(".sif")
    env = {**ENV, "PATH": f"{BIN}:{os.defpath}:/usr/sbin", "HOME": str(folder)}
    subprocess.run([BIN / "apptainer", "--quiet", "build", image, root], env=env, check=True)
    return image
