"""An Airflow for many runs at once, driven from many threads.

On SQLite, a change made through the REST API stalls the server's event loop until the database is free, so it
deadlocks with any other write in that server. Hence one change at a time.
"""

import contextlib
import threading
import uuid
import warnings
from pathlib import Path

from tests.rigs.airflow import AirflowRig


class BusyAirflow(AirflowRig):
    """`folder` becomes the user's home, and holds Airflow's."""

    def __init__(self, folder, *, env=None, sweeps=False):
        self.sweeps = sweeps
        config = {
            "hpc.sweep_interval": 15 if sweeps else 0,
            "core.parallelism": 12,
            "core.max_active_runs_per_dag": 100,
            "core.plugins_folder": Path(__file__).with_name("plugins"),
            "core.test_connection": "Enabled",
        }
        super().__init__(home=folder / "airflow", config=config, env={"HOME": str(folder), **(env or {})})
        self._changing, self._checking = threading.Lock(), threading.RLock()
        #: How often a task has been cleared, and how many crashes of a triggerer have been put down to that.
        self.clears = self.forgiven = 0

    def clear(self, *arguments, **options):
        self.clears += 1
        super().clear(*arguments, **options)

    def order(self, run, task_id, action, names):
        """As the tab's buttons, which "stop" or "rerun" jobs."""
        ledger = self.state_store(run, task_id)["hpc.ledger"]
        wish = {"id": uuid.uuid4().hex, "try_number": ledger["current"].get("number", 1), "names": names}
        wish |= {"run_id": run.run_id, "task_id": task_id}
        stage = {"stage_id": ledger["stage_id"]}
        with self._changing:
            reply = self.http.post(f"/hpc-tab/api/dags/{run.dag_id}/{action}", params=stage, json=wish)
        assert reply.is_success, reply.text

    def check(self):
        """A triggerer that a clear has crashed is started again, as a deployment would. Any other exit is an error."""
        with self._checking:
            try:
                super().check()
            except RuntimeError:
                crashed = [each for each in self.triggerers if each.died_of_a_clear()]
                if not crashed or self.forgiven + len(crashed) > self.clears:
                    raise
                self.forgiven += len(crashed)
                warnings.warn(f"A clear has crashed Airflow's triggerer, {self.forgiven} time(s) now", stacklevel=2)
                for each in crashed:
                    each.kill()
                self.start_triggerer()

    def api(self, method, path, body=None, **query):
        with contextlib.nullcontext() if method == "GET" else self._changing:
            return super().api(method, path, body, **query)
