import pytest

from airflow_hpc_provider.testing._sshd import Sshd


@pytest.fixture(autouse=True)
def dot_ssh(tmp_path, monkeypatch):
    """The user's ~/.ssh, empty, and no agent."""
    folder = tmp_path / "home" / ".ssh"
    folder.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return folder


@pytest.fixture
def sshd():
    with Sshd() as server:
        yield server


@pytest.fixture(params=["ssh", "openssh"])
def kind(request):
    return request.param
