"""A real Grid Engine of one host, with the queue all.q and the parallel environments smp and mpi."""

import re

from tests.rigs.unprivileged import USER, UnprivilegedRig
from tests.rigs.waiting import wait_for


def changed(text, **values):
    for key, value in values.items():
        text, count = re.subn(rf"(?m)^{key}\s(?:.*\\\n)*.*", f"{key} {value}", text)
        assert count == 1, key
    return text


class GridEngineRig(UnprivilegedRig):
    conn_type = "gridengine"
    commands = ("qsub", "qstat", "qdel", "qacct", "qalter", "qconf")

    def start(self):
        root, share = self.folder, self.prefix / "root/usr/share/gridengine"
        self.env |= {"SGE_ROOT": root, "SGE_CELL": "default", "SGE_QMASTER_PORT": 6444, "SGE_EXECD_PORT": 6445}
        self.run("mkdir", "-p", "default/common", "spool", "qmaster", "execd", "tmp")
        self._write("default/common/act_qmaster", "localhost\n")
        bootstrap = changed(
            (share / "default-bootstrap").read_text(),
            admin_user=USER.pw_name,
            spooling_params=root / "spool",
            binary_path=self.prefix / "bin",
            qmaster_spool_dir=root / "qmaster",
        )
        self._write("default/common/bootstrap", bootstrap)
        configuration = changed(
            (share / "default-configuration").read_text(),
            execd_spool_dir=root / "execd",
            mailer="/bin/true",
            min_uid=0,
            min_gid=0,
            login_shells="none",
            load_report_time="00:00:02",
            max_aj_tasks=1000,
            reporting_params="accounting=true reporting=false flush_time=00:00:01 accounting_flush_time=00:00:00",
        )
        self.run("spoolinit", "berkeleydb", "libspoolb", root / "spool", "init")
        self.run("spooldefaults", "configuration", self._write("configuration", configuration))
        self.run("spooldefaults", "complexes", share / "util/resources/centry")
        self.run("spooldefaults", "usersets", share / "util/resources/usersets")
        self.run("spooldefaults", "managers", USER.pw_name)

        self.daemon("sge_qmaster", SGE_ND=1).wait_until(lambda: self.run("qconf", "-sh", check=False))
        self.run("qconf", "-as", "localhost")
        pace = {"schedule_interval": "0:0:1", "flush_submit_sec": 1, "flush_finish_sec": 1}
        self.configure("-Msconf", changed(self.run("qconf", "-ssconf"), schedd_job_info="true", **pace))
        for name in ("smp", "mpi"):
            self.run("qconf", "-Ap", share / "util/resources/pe" / name)
        queue = {"qname": "all.q", "hostlist": "localhost", "slots": 16, "load_thresholds": "NONE"}
        # A job's TMPDIR is named after its id, so in /tmp one rig would remove another's.
        self.configure("-Aq", changed(self.run("qconf", "-sq"), pe_list="smp mpi", tmpdir=root / "tmp", **queue))
        self.daemon("sge_execd", SGE_ND=1).wait_until(lambda: "lx-" in self.run("qhost"))

    def live_jobs(self):
        return re.findall(r"(?m)^ *(\d+) ", self.run("qstat"))

    def remove_jobs(self):
        if self.live_jobs():
            self.run("qdel", "-u", USER.pw_name, check=False)
            wait_for(lambda: not self.live_jobs())

    def configure(self, option, text):
        """Has qconf read `text`. Only -Mconf minds the name of the file."""
        self.run("qconf", option, self._write("global", text))

    def _write(self, name, text):
        self.run("tee", name, stdin=text)
        return self.folder / name
