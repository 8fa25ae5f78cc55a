"""The contract's `Site` for a `CommandStandIn`."""

from tests.contract.suite import Site


class CommandSite(Site):
    impossible = {"options": {"I": True}}

    def __init__(self, hook_class, cluster, **extras):
        self.hook_class, self.cluster = hook_class, cluster
        self.extras = {"work_dir": str(cluster.folder / "work"), "login_shell": False, **extras}

    def connection(self, **extras):
        extra = {"login_setup": self.cluster.login_setup, **self.extras, **extras}
        return {"conn_type": self.hook_class.conn_type, "extra": extra}

    def live_jobs(self):
        return self.cluster.live_jobs()

    def lose_next_reply(self):
        self.cluster.arm("lost_reply")

    def refuse_next(self):
        self.cluster.arm("refused")

    def break_status(self, garbage):
        self.cluster.arm("status_garbage" if garbage else "status_fails", times=None)

    def mend(self):
        self.cluster.lift("status_garbage", "status_fails")

    def kill_from_outside(self):
        for job in self.cluster.live_jobs():
            self.cluster.evict(job.id, "killed")
