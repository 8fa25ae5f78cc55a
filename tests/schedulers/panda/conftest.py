import pytest

from tests.conftest import QUICK
from tests.schedulers.panda.site import panda_site


@pytest.fixture
def site():
    with panda_site() as site:
        yield site


@pytest.fixture
def grid(site):
    return site.grid


@pytest.fixture
def connect(site, make_hook):
    """`connect(user, **extras)`: a hook on the grid."""
    return lambda user="alice", **extras: make_hook(site.hook_class, site.connection(user, **QUICK | extras))


@pytest.fixture
def hook(connect):
    return connect()
