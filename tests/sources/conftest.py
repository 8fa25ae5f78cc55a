import shutil

import pytest


@pytest.fixture
def home(slurm, tmp_path):
    """The home folder on the cluster, which is put back as it was."""
    shutil.copytree(slurm.sshd.home, tmp_path / "home as it was", symlinks=True)
    yield slurm.sshd.home
    shutil.rmtree(slurm.sshd.home)
    shutil.move(tmp_path / "home as it was", slurm.sshd.home)
