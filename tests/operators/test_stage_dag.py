def test_example_stage_is_deferred_retried_and_reduced(airflow, run_example, slurm):
    run = run_example("example_stage", cluster=slurm.connection())

    assert "Pausing task as DEFERRED" in airflow.log(run, "sweep")
    assert airflow.xcom(run, "reduce") == {"best": "x12", "value": 3}
    xcoms = airflow.xcoms(run, "sweep")
    assert xcoms["objectives"] == {f"x{x}": (x - 12) ** 2 + 3 for x in range(20)}
    assert [job["attempts"] for job in xcoms["return_value"]["job_statuses"]] == [1] * 7 + [2] + [1] * 12
    assert xcoms["return_value"]["success"]
    assert all(details["status"] for details in xcoms["results_details"].values())
    assert (xcoms["stage_status"]["status"], xcoms["stage_status"]["counts"]) == ("completed", {"completed": 20})
    assert len(slurm.faults.calls("sbatch")) == 2
    assert not slurm.live_jobs()
    print(airflow.log(run, "sweep"))
