"""The contract's `Site` for a `CommandStandIn`."""

from tests.contract.standin_site import StandInSite


class CommandSite(StandInSite):
    impossible = {"options": {"I": True}}

    def __init__(self, hook_class, cluster, **extras):
        super().__init__(cluster)
        self.hook_class = hook_class
        self.extras = {"work_dir": str(cluster.folder / "work"), "login_shell": False, **extras}

    def connection(self, **extras):
        extra = {"login_setup": self.stand_in.login_setup, **self.extras, **extras}
        return {"conn_type": self.hook_class.conn_type, "extra": extra}
