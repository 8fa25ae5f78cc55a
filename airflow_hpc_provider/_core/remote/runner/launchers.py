"""Makes srun and mpirun see a packed job's share as all that there is.

No job is pinned to cores, so its steps overlap all others, and may run on any of the allocation's.
"""

import os
import re
import shlex
import shutil
import subprocess
from typing import Any, Dict, List, Pattern

from .jobs import BASH

# Those of the step that runs the runners, and those that describe the whole allocation's tasks.
NOT_A_JOBS = re.compile(
    r"SLURM_(STEP|SRUN_COMM|CPU_BIND|MEM_BIND|DISTRIBUTION|LAUNCH_NODE|MEM_PER_[CG]PU|NTASKS_PER|GTIDS|PMI).*|PMIX?_.*"
)
# Left to itself, each mpirun would bind its ranks to the node's first cores.
UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "I_MPI_PIN": "off",
    "MV2_ENABLE_AFFINITY": "0",
}
# Schedulers set these to the allocation's CPUs. Most of those for threads outrank OMP_NUM_THREADS.
THREADS = re.compile(
    r"\w+_NUM_THREADS|ROOT_MAX_THREADS|OMP_THREAD_LIMIT|GOMAXPROCS|PYTHON_CPU_COUNT|CUBACORES|TF_LOOP_PARALLEL_ITERATIONS"
)
SLOTS = re.compile(r"NSLOTS|NCPUS|PBS_(NP|NUM_PPN|NCPUS)|LSB_(DJOB_NUMPROC|MAX_NUM_PROCESSORS)")
HOST_FILES = ("OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile", "HYDRA_HOST_FILE")


class Launchers:
    def __init__(self, settings: Dict[str, Any], scratch: str, prefix: str) -> None:
        """It changes this process's variables, which jobs inherit. ``prefix`` is for files that all nodes see."""
        self._scratch = scratch
        #: The allocation's nodes, by their numbers.
        self.names = [os.environ.get("SLURMD_NODENAME", "")]
        self._srun = shutil.which("srun") if "SLURM_CPUS_PER_TASK" in os.environ else None
        for key, value in UNBOUND.items():
            os.environ.setdefault(key, value)
        if not self._srun:
            return
        #: Before 22.05, steps overlap only in their CPUs, and wait for each other's memory and GPUs.
        self._is_old = bool(re.search(r" (20|21)\.", self._ask("srun", "--version")))
        for key in list(filter(NOT_A_JOBS.fullmatch, os.environ)):
            del os.environ[key]
        os.environ.update(SLURM_OVERLAP="1", SLURM_CPU_BIND="none", SLURM_NODEID="0", SLURM_PROCID="0")
        # The folder may be mounted noexec.
        if os.access(_program(prefix + ".prolog", "task_prolog.sh"), os.X_OK):
            os.environ.setdefault("SLURM_TASK_PROLOG", prefix + ".prolog")
        if settings["nodes"] > 1:
            self.names = self._ask("scontrol", "show", "hostnames").split()
            os.environ.pop("SLURM_MPI_TYPE", None)
            if os.environ.get("HPC_MPI_TYPE"):
                os.environ["SLURM_MPI_TYPE"] = os.environ["HPC_MPI_TYPE"]
        os.mkdir(scratch + "/bin")
        _program(scratch + "/bin/srun", "srun.sh", "hpc_srun=" + shlex.quote(self._srun))
        os.environ["PATH"] = "%s/bin:%s" % (scratch, os.environ["PATH"])

    def variables(self, plan: Dict[str, Any], gpus: Dict[int, Dict[str, str]]) -> Dict[str, object]:
        """``gpus`` has the variables for those on each of the job's nodes, by its number. This one is the first."""
        # Programs go by these, and would each take the whole node.
        found: Dict[str, object] = {**_at_most(THREADS, plan["cpus"]), **_at_most(SLOTS, plan["cpus"] * plan["tasks"])}
        found.update(gpus[min(gpus)], OMP_NUM_THREADS=plan["cpus"])
        if self._srun:
            found.update(self._for_slurm(plan, gpus))
        elif plan["tasks"] > 1:
            hosts = "%s/hosts-%d" % (self._scratch, plan["tasks"])
            if not os.path.exists(hosts):
                with open(hosts, "w") as file:
                    file.write("localhost\n" * plan["tasks"])
            own = ["PBS_NODEFILE"] if "PBS_NODEFILE" in os.environ else []
            found.update(dict.fromkeys([*HOST_FILES, "I_MPI_HYDRA_HOST_FILE", *own], hosts))
            found.update(dict.fromkeys(["OMPI_MCA_ras", "PRTE_MCA_ras"], "^tm,pbs,lsf,gridengine"))
        return found

    def _for_slurm(self, plan: Dict[str, Any], gpus: Dict[int, Dict[str, str]]) -> Dict[str, object]:
        names: List[str] = [self.names[number] for number in sorted(gpus)]
        tasks, cpus, each = plan["tasks"], plan["cpus"], "%%d(x%d)" % len(names) if names[1:] else "%d"
        found: Dict[str, object] = {
            **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS"], tasks * len(names)),
            **dict.fromkeys(["SLURM_NNODES", "SLURM_JOB_NUM_NODES"], len(names)),
            "SLURM_CPUS_PER_TASK": cpus,
            "SLURM_CPUS_ON_NODE": cpus * tasks,
            "SLURM_TASKS_PER_NODE": each % tasks,
            "SLURM_JOB_CPUS_PER_NODE": each % (cpus * tasks),
        }
        if "SRUN_CPUS_PER_TASK" in os.environ:
            found["SRUN_CPUS_PER_TASK"] = cpus
        if "SLURM_TRES_PER_TASK" in os.environ:
            # srun refuses to start if the two differ.
            found["SLURM_TRES_PER_TASK"] = re.sub(
                r"\b(cpu[=:])\d+", r"\g<1>%d" % cpus, os.environ["SLURM_TRES_PER_TASK"]
            )
        if plan["memory"] or self._is_old:
            found["SLURM_MEM_PER_NODE"] = plan["memory"] // 1024**2
        options: List[str] = []
        if self.names[1:]:
            found.update(dict.fromkeys(["SLURM_NODELIST", "SLURM_JOB_NODELIST"], ",".join(names)))
            others = [name for name in self.names if name not in names]
            options += ["--exclude=" + ",".join(others)] if others else []
        # Of several nodes, the runners' own step holds all the GPUs.
        takes_gpus = self._is_old and plan["gpus"] and not self.names[1:]
        if self._is_old and gpus[min(gpus)]:
            options.append("--gres=gpu:%d" % plan["gpus"] if takes_gpus else "--gres=none")
        found["HPC_SRUN_OPTIONS"] = " ".join(options)
        if gpus[min(gpus)] and not takes_gpus:
            pairs = ((self.names[number], *pair) for number, own in gpus.items() for pair in own.items())
            found["HPC_STEP_GPUS"] = " ".join("%s:%s=%s" % each for each in pairs)
        return found

    def _ask(self, program: str, *arguments: str) -> str:
        """Neither question reaches the controller."""
        path = os.path.join(os.path.dirname(str(self._srun)), program)
        return subprocess.run([shutil.which(path) or program, *arguments], stdout=subprocess.PIPE).stdout.decode()


def _at_most(names: Pattern[str], most: int) -> Dict[str, int]:
    given = {key: value for key, value in os.environ.items() if names.fullmatch(key) and value.isdecimal()}
    return {key: min(int(value), most) for key, value in given.items()}


def _program(path: str, script: str, head: str = "") -> str:
    with open(os.path.join(os.path.dirname(__file__), script)) as source, open(path, "w") as file:
        file.write("#!%s\n%s\n%s" % (BASH, head, source.read()))
    os.chmod(path, 0o700)
    return path
