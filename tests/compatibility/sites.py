"""The stage that is stored for each scheduler, and how its site's state is saved and put back.

These tests must pass unchanged however the package is arranged inside, so they use only its public names.
"""

import contextlib
import dataclasses
import itertools
import json
import shutil
import sqlite3
from pathlib import Path

from airflow_hpc_provider.operators.bohrium import BohriumOperator
from airflow_hpc_provider.operators.clusterx import ClusterxOperator
from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.panda import PandaOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator
from airflow_hpc_provider.operators.unischeduler import UniSchedulerOperator
from tests.standins import Job
from tests.standins.bohrium import BohriumStandIn
from tests.standins.bohrium.api import Group
from tests.standins.clusterx import ClusterxStandIn
from tests.standins.panda import PandaGrid
from tests.standins.unischeduler import UniSchedulerStandIn

DONE = 'echo 1 > "$HPC_OBJECTIVES"; echo "[2]" > out.json; echo "said $HPC_ATTEMPT"'
OUTPUTS = [{"path": "out.json", "format": "json"}]
INPUTS = [{"text": "kept", "path": "in.txt"}]


def second_time_lucky(x):
    import os
    import pathlib

    assert os.environ["HPC_ATTEMPT"] == "2"
    return {"double": 2 * x, "input": pathlib.Path("in.txt").read_text()}


class Site:
    """All that a site keeps is in `state()` and in the files under `folder`."""

    outputs = OUTPUTS
    resources = {}

    def __init__(self, folder):
        self.folder = folder
        self.work_dir = str(folder / "work")

    @contextlib.contextmanager
    def running(self, slurm):
        yield

    def jobs(self):
        """The first completes, and the second fails once."""
        again = {"function": second_time_lucky, "params": {"x": 21}, "inputs": INPUTS, "resources": self.resources}
        return [{"name": "done", "command": DONE, "outputs": self.outputs}, {"name": "again", **again}]

    def places(self):
        """What differs from run to run, by the text that stands for it in a sample."""
        return {"/SITE": str(self.folder)}

    def state(self):
        return {}

    def restore(self, state):
        pass


class Local(Site):
    operator = LocalOperator

    def connection(self):
        return {"conn_type": "local", "extra": {"work_dir": self.work_dir}}


class SlurmScripts(Site):
    """Slurm has forgotten the jobs, and may have given their ids to others."""

    operator = SlurmOperator

    @contextlib.contextmanager
    def running(self, slurm):
        self.slurm = slurm()
        yield

    def connection(self):
        return self.slurm.connection(work_dir=self.work_dir)

    def jobs(self):
        done, again = self.folder.with_name("done.sbatch"), self.folder.with_name("again.sbatch")
        done.write_text(f"#!/bin/bash\n#SBATCH --time=5\n{DONE}\n")
        again.write_text(
            "#!/bin/bash\n#SBATCH --job-name=mine\n#SBATCH --comment=note\n#SBATCH --output=own-%j.log\n"
            '[ "$HPC_ATTEMPT $SLURM_JOB_NAME" = "2 mine" ] || exit 3\n'
            'printf \'{"double": 42, "input": "%s"}\' "$(cat in.txt)" > "$HPC_OBJECTIVES"\n'
        )
        return [
            {"name": "done", "script": str(done), "outputs": OUTPUTS},
            {"name": "again", "script": str(again), "inputs": INPUTS},
        ]


class StandInSite(Site):
    _PATHS = ("cwd", "stdout", "stderr", "stdin")

    @contextlib.contextmanager
    def running(self, slurm):
        with self.stand_in() as self.service:
            yield

    def places(self):
        return {"/SERVICE": str(self.service.folder), **super().places()}

    def state(self):
        for job in self.service.jobs.values():
            if job.cwd.is_relative_to(self.service.folder):
                copy = self.folder / "service" / job.cwd.relative_to(self.service.folder)
                shutil.copytree(job.cwd, copy, symlinks=True)
        return {"jobs": [self.record_of(job) for job in self.service.jobs.values()]}

    def record_of(self, job):
        record = {key: value for key, value in vars(job).items() if value and key not in ("env", "uid")}
        return record | {key: str(record[key]) for key in self._PATHS if key in record} | {"exit_code": job.exit_code}

    def restore(self, state):
        if (files := self.folder / "service").exists():
            shutil.copytree(files, self.service.folder, symlinks=True, dirs_exist_ok=True)
        for record in state["jobs"]:
            job = Job(**record | {key: Path(record[key]) for key in self._PATHS if key in record})
            self.service.jobs[job.id] = job


class UniScheduler(StandInSite):
    operator, stand_in = UniSchedulerOperator, UniSchedulerStandIn
    resources = {"walltime": "10m"}

    def connection(self):
        extra = {"work_dir": self.work_dir, "login_setup": self.service.login_setup}
        return {"conn_type": "unischeduler", "extra": extra}

    def restore(self, state):
        super().restore(state)
        self.service.next_id += len(state["jobs"])


class Bohrium(StandInSite):
    operator, stand_in = BohriumOperator, BohriumStandIn
    resources = {"walltime": "10m"}

    def connection(self):
        return self.service.connection(results_dir=self.work_dir)

    def record_of(self, job):
        return super().record_of(job) | {"notes": {"group": dataclasses.asdict(job.notes["group"]), "sandbox": False}}

    def restore(self, state):
        super().restore(state)
        self.service.api._numbers = itertools.count(2001)
        for job in self.service.jobs.values():
            job.notes["group"] = Group(**job.notes["group"])
            self.service.api.groups.append(job.notes["group"])
            self.service._finish(job)


class ClusterxCarried(StandInSite):
    operator, stand_in = ClusterxOperator, ClusterxStandIn
    outputs = []
    resources = {"walltime": "10m", "nodes": 1}

    def connection(self):
        return {"conn_type": "clusterx", "extra": {"python": self.service.python, "log_delay": 0.5}}


class ClusterxShared(ClusterxCarried):
    outputs = OUTPUTS

    def connection(self):
        return {"conn_type": "clusterx", "extra": {"python": self.service.python, "work_dir": self.work_dir}}


class Panda(Site):
    """The state is the rows of iDDS's database, and the sandbox."""

    operator = PandaOperator
    outputs = []

    @contextlib.contextmanager
    def running(self, slurm):
        with PandaGrid() as self.grid:
            yield

    def connection(self):
        extra = {"vo": self.grid.vo, "ca_path": str(self.grid.ca_file)}
        login = {"host": self.grid.url, "login": "al", "password": self.grid.token("al")}
        return {"conn_type": "panda", **login, "extra": extra}

    def places(self):
        grid = self.grid
        return {"/SERVICE": str(grid.folder), "https://PANDA": grid.origin, "http://IDDS": grid.idds_url}

    @contextlib.contextmanager
    def _database(self):
        with contextlib.closing(sqlite3.connect(self.grid.folder / "idds.db", timeout=60)) as database, database:
            database.row_factory = sqlite3.Row
            database.create_function("md5", 1, str, deterministic=True)
            yield database

    def state(self):
        shutil.copytree(self.grid.folder / "cache", self.folder / "cache")
        with self._database() as database:
            return {
                table: [
                    {key: value for key, value in dict(row).items() if value is not None}
                    for row in database.execute(f"select * from {table}")
                ]
                for table in ("requests", "transforms", "messages")
            }

    def restore(self, state):
        shutil.copytree(self.folder / "cache", self.grid.folder / "cache", dirs_exist_ok=True)
        with self._database() as database:
            for table, rows in state.items():
                for row in rows:
                    marks = ", ".join("?" * len(row))
                    database.execute(f"insert into {table} ({', '.join(row)}) values ({marks})", [*row.values()])
        self.grid.works()


SITES = {
    "local": Local,
    "slurm_scripts": SlurmScripts,
    "unischeduler": UniScheduler,
    "bohrium": Bohrium,
    "clusterx_shared": ClusterxShared,
    "clusterx_carried": ClusterxCarried,
    "panda": Panda,
}


def connection_of(site):
    connection = site.connection()
    return json.dumps(connection | {"extra": connection["extra"] | {"min_poll_interval": 0.2, "grace_period": 4}})
