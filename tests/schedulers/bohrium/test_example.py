import pytest

from tests.conftest import QUICK


@pytest.mark.parametrize("bohrium", ["newer"], indirect=True)
def test_example_runs_through_airflow(airflow, run_example, bohrium, tmp_path):
    run = run_example("example_bohrium", bohrium=bohrium.connection(**QUICK, results_dir=str(tmp_path)))

    log, xcoms = airflow.log(run, "scan"), airflow.xcoms(run, "scan")
    assert "Pausing task as DEFERRED" in log
    assert xcoms["return_value"]["artifacts"]["r0.74/energy.txt"] == "-4.5\n"
    assert airflow.xcom(run, "lowest") == "r0.74"
    assert (len(bohrium.submissions()), bohrium.live_jobs()) == (4, [])
    for secret in (bohrium.access_key, "signature="):
        assert secret not in log + str(xcoms)
