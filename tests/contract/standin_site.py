"""The contract's `Site` for a `StandIn`."""

from tests.contract.suite import Site


class StandInSite(Site):
    def __init__(self, stand_in):
        self.stand_in = stand_in

    def live_jobs(self):
        return self.stand_in.live_jobs()

    def lose_next_reply(self):
        self.stand_in.arm("lost_reply")

    def refuse_next(self):
        self.stand_in.arm("refused")

    def break_status(self, garbage):
        self.stand_in.arm("status_garbage" if garbage else "status_fails", times=None)

    def mend(self):
        self.stand_in.lift("status_garbage", "status_fails")

    def kill_from_outside(self):
        for job in self.live_jobs():
            self.stand_in.kill(job.id)
