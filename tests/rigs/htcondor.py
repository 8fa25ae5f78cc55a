"""A real personal HTCondor pool of one host, with 16 cores and 8 GB to hand out."""

from tests.rigs.unprivileged import USER, UnprivilegedRig
from tests.rigs.waiting import wait_for

CONFIGURATION = """
LOCAL_DIR = {folder}
RELEASE_DIR = {prefix}/root/usr
BIN = {prefix}/bin
SBIN = $(BIN)
LIBEXEC = $(BIN)
LOG = $(LOCAL_DIR)/log
LOCK = $(LOG)
RUN = $(LOG)
SPOOL = $(LOCAL_DIR)/spool
EXECUTE = $(LOCAL_DIR)/execute
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
# With none at all, the starter of 23.9 crashes while it says what it can do.
FILETRANSFER_PLUGINS = /bin/false
STARTER_LIST = STARTER
JAVA =
SINGULARITY =
DOCKER =
BASE_CGROUP =
MAIL = /bin/true

DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
use FEATURE: PartitionableSlot
NUM_CPUS = 16
MEMORY = 8192
RUNBENCHMARKS = False
MOUNT_UNDER_SCRATCH =

CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
SEC_ADMINISTRATOR_AUTHENTICATION = REQUIRED
ALLOW_READ = *
ALLOW_WRITE = {user}@*
ALLOW_DAEMON = $(ALLOW_WRITE) condor@*
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = $(ALLOW_DAEMON)

NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
SCHEDD_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 2
POLLING_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 1
STARTER_INITIAL_UPDATE_INTERVAL = 1
STARTER_UPDATE_INTERVAL = 1
PROCD_MAX_SNAPSHOT_INTERVAL = 1
CONDOR_FSYNC = False
MAX_JOBS_PER_SUBMISSION = 1000
# Without root there are no cgroups, so memory is policed as at sites that have none.
use POLICY: Hold_If_Memory_Exceeded
"""


class HTCondorRig(UnprivilegedRig):
    conn_type = "htcondor"
    commands = ("condor_submit", "condor_q", "condor_rm", "condor_release", "condor_history", "condor_status")

    def start(self):
        self.env["CONDOR_CONFIG"] = self.folder / "condor_config"
        self.run("mkdir", "log", "spool", "execute")
        self.run(
            "tee",
            "condor_config",
            stdin=CONFIGURATION.format(folder=self.folder, prefix=self.prefix, user=USER.pw_name),
        )
        master = self.daemon("condor_master", "-f")
        master.wait_until(lambda: self.run("condor_status", "-af", "Name", check=False))
        master.wait_until(lambda: self.run("condor_q", "-totals", check=False))

    def live_jobs(self):
        return self.run("condor_q", "-af:j", "JobStatus").splitlines()

    def remove_jobs(self):
        if self.live_jobs():
            self.run("condor_rm", "-all", check=False)
            wait_for(lambda: not self.live_jobs())
