from urllib.parse import urlsplit

import psutil

DAG = """
    import time
    from airflow.providers.standard.sensors.filesystem import FileSensor
    from airflow.sdk import DAG, task

    with DAG("stock"):
        @task(retries=1)
        def work(ti=None, task_state_store=None):
            task_state_store.set("try", ti.try_number)
            time.sleep(600 if ti.try_number == 1 else 0)
            return {"version": VERSION}

        work()
        FileSensor(task_id="wait", fs_conn_id="files", filepath="flag", deferrable=True, poke_interval=0.2)
"""


def test_stock_operators_go_through_a_kill_a_mark_and_a_clear(airflow, tmp_path):
    airflow.add_connection("files", {"conn_type": "fs", "extra": {"path": str(tmp_path)}})
    airflow.write_dag("stock.py", DAG.replace("VERSION", "1"))
    run = airflow.trigger("stock")
    airflow.wait_until_watched(run, "wait")

    airflow.write_dag("stock.py", DAG.replace("VERSION", "2"))
    airflow.kill_worker(run, "work")
    airflow.wait_for_task(run, "work", "success")
    assert airflow.xcoms(run, "work") == {"return_value": {"version": 2}}
    assert airflow.state_store(run, "work") == {"try": 2}

    airflow.mark(run, "wait", "failed")
    assert airflow.wait_for_run(run) == "failed"
    airflow.clear(run, "wait")
    airflow.wait_until_watched(run, "wait", try_number=2)
    (tmp_path / "flag").touch()
    assert airflow.wait_for_run(run) == "success"
    assert "Found File" in airflow.log(run, "wait", try_number=2)


def test_only_the_two_api_servers_listen_and_only_on_loopback(airflow):
    pids = {process.pid for part in airflow._components.values() for process in part.processes()}
    sockets = [socket for socket in psutil.net_connections() if socket.status == "LISTEN" and socket.pid in pids]

    workers_port = urlsplit(airflow.env["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"]).port
    assert {socket.laddr for socket in sockets} == {("127.0.0.1", airflow.port), ("127.0.0.1", workers_port)}
