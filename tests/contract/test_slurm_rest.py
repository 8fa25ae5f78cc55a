"""The contract through a real slurmrestd. `make test-slurm` runs all of it on each release that has one."""

import pytest

from tests.contract.profiles import only
from tests.contract.random_faults import RandomFaults
from tests.contract.suite import Contract
from tests.contract.test_slurm import SlurmSite
from tests.rigs.slurm import INSTALLED, NEEDS_REST, SlurmRig

SUBMIT, STATUS = "POST .*/submit", "GET /slurm/.*/job"


class RestSite(SlurmSite):
    impossible = {"options": {"reboot": True}}

    def __init__(self, rig, **extras):
        super().__init__(rig)
        self._extras = extras

    def connection(self, **extras):
        return self.rig.connection(**self._extras, **extras)

    def lose_next_reply(self):
        self.rig.proxy.lose_reply(SUBMIT)

    def refuse_next(self):
        self.rig.proxy.rewrite(SUBMIT, b'"job":{', b'"job":{"partition":"nowhere",')

    def break_status(self, garbage):
        self.rig.proxy.answer(STATUS, 200 if garbage else 502, b"<html>Bad Gateway</html>")

    def mend(self):
        self.rig.proxy.lift()


# One process starts the cluster.
@NEEDS_REST
@pytest.mark.xdist_group("rest_contract")
class TestSlurmRest(RandomFaults, Contract):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls):
        with SlurmRig(rest=True, accounting=True) as rig:
            yield rig

    @pytest.fixture
    def site(self, rig):
        yield RestSite(rig)
        commands = rig.faults.calls()
        rig.reset()
        assert commands == []


@only(
    "each_jobs_result",
    "one_failure",
    "text_arrives",
    "cancel_",
    "lost_reply",
    "refusal",
    "chain",
    "packed_jobs",
    "ceiling",
)
@pytest.mark.xdist_group("rest_contract")
class TestOldApiWithAMountedFolder(Contract):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls):
        with SlurmRig(release=INSTALLED, rest=True) as rig:
            yield rig

    @pytest.fixture
    def site(self, rig):
        yield RestSite(rig, transport="local")
        logins = rig.logins()
        rig.reset()
        assert logins == 0
