"""What the grid says of a job can quote it."""

import base64

from tests.conftest import QUICK

DAG = """
from airflow.sdk import DAG

from airflow_hpc_provider.operators.panda import PandaOperator

with DAG("panda_quotes"):
    PandaOperator(
        task_id="t",
        conn_id="panda_quotes",
        jobs=[{"command": "true", "resources": {"options": {"init_env": './absent-{{ conn.licence.password }} "$@"'}}}],
        policy={"poll_interval": 0.5},
    )
"""


def test_a_launchers_error_that_quotes_a_templates_secret_is_masked(airflow, site):
    airflow.add_connection("panda_quotes", site.connection(**QUICK))
    airflow.add_connection("licence", {"conn_type": "generic", "password": "s3cret-licence"})
    airflow.write_dag("panda_quotes.py", DAG)
    run = airflow.trigger("panda_quotes")
    assert airflow.wait_for_run(run) == "failed"
    xcoms, log = str(airflow.xcoms(run, "t")), airflow.log(run, "t")
    assert "absent-***: No such file" in xcoms
    assert "s3cret" not in xcoms
    assert "s3cret" not in log
    stored = airflow.state_store(run, "t")
    (jobs,) = (head for key, head in stored.items() if key.startswith("hpc.jobs-"))
    assert ("s3cret" in str(stored), base64.b64decode(jobs["packed"]).startswith(b"gAAAA")) == (False, True)
