from tests.conftest import QUICK


def test_example_evaluates_design_points_and_picks_the_best(airflow, run_example, site, grid):
    connection = site.connection(**QUICK)
    run = run_example("example_panda", panda=connection)

    assert airflow.xcom(run, "best") == {"design": "r110_t4", "resolution": 1.5}
    xcoms = airflow.xcoms(run, "evaluate")
    assert xcoms["objectives"]["r90_t4"] == {"resolution": 21.5}
    assert len(xcoms["results_details"]) == 4
    for details in xcoms["results_details"].values():
        assert (details["status"], details["error"]) == (True, None)
        assert details["metrics"]["start_time"] <= details["metrics"]["end_time"]
    log = airflow.log(run, "evaluate")
    assert "Pausing task as DEFERRED" in log
    assert connection["password"] not in f"{log}{xcoms}{airflow.state_store(run, 'evaluate')}"
    assert [request["commands"] for request in grid.requests()] == [["close"], ["close"]]
    assert len(grid.works()) == 5
