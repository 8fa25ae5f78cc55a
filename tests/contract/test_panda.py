import pytest

from tests.contract.suite import Contract
from tests.schedulers.panda.site import panda_site


class TestPanda(Contract):
    @pytest.fixture
    def site(self):
        with panda_site() as site:
            yield site
