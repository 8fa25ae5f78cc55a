import json
import subprocess

import pytest

from tests.standins.clusterx import PROFILES, ClusterxStandIn

PRELUDE = """
import json, os
from clusterx import CLUSTER, CLUSTER_MAPPING
cluster, Params = CLUSTER_MAPPING[CLUSTER]["type"](), CLUSTER_MAPPING[CLUSTER]["params"]

def error(call):
    try:
        call()
    except Exception as error:
        return str(error)
"""


def python(site, code):
    command = [site.python, "-c", code]
    return subprocess.run(command, env={"SECRET": "s3"}, input="", capture_output=True, text=True)


def evaluate(site, expression):
    child = python(site, f"{PRELUDE}\nprint(json.dumps({expression}))")
    assert child.returncode == 0, child.stderr
    *logged, value = child.stdout.splitlines()
    assert logged
    return json.loads(value)


@pytest.mark.parametrize("profile", PROFILES)
def test_job_runs_and_another_process_sees_it(profile):
    with ClusterxStandIn(PROFILES[profile]) as site:
        params = "Params(job_name='mine', cmd='echo \"[$SECRET]\"; exit 3', no_env=True, walltime=1)"
        job = evaluate(site, f"cluster.run({params}).model_dump()")
        assert (job["job_name"] != "mine") == site.quirks.name_suffix
        assert "exit_code" not in job
        site.wait_until_idle()
        calls = "[cluster.get_job_info({0!r}).status, cluster.get_log({0!r})]".format(job["job_id"])
        status, log = evaluate(site, calls.replace(")]", ", hours=1)]") if profile == "ssp" else calls)
        assert (status, log.strip()) == ("Failed", "[]")


def test_run_can_raise_with_a_job_that_a_full_listing_hides():
    with ClusterxStandIn() as site:
        site.arm("read_back_fails")
        site.crowd(20)
        raised, hidden, found, proxied = evaluate(
            site,
            """[
                error(lambda: cluster.run(Params(job_name="mine", cmd="sleep 300"))),
                len(cluster.list_jobs(regex="mine")),
                len(cluster.list_jobs(regex="in", num=21)),
                os.environ.update(https_proxy="http://127.0.0.1:1") or error(cluster.list_jobs),
            ]""",
        )
        assert "503" in raised
        assert (hidden, found, len(site.live_jobs())) == (0, 1, 1)
        assert "ProxyError" in proxied
        assert "export SECRET=s3" in site.scripts()[0]


def test_stop_without_an_id_stops_everything_on_volc():
    with ClusterxStandIn(PROFILES["volc"]) as site:
        (bystander,) = site.crowd(1)
        evaluate(site, "[cluster.run(Params(cmd='sleep 300', num_nodes=2)).job_id, cluster.stop(job_id=None)]")
        site.wait_until_idle()
        assert [job.cause for job in [bystander, *site.jobs.values()]] == ["killed", "killed"]


def test_broken_installations():
    with ClusterxStandIn() as site:
        site.break_backend()
        assert python(site, "import clusterx as c; print(c.CLUSTER_MAPPING[c.CLUSTER]['type'])").stdout == "None\n"
        site.config_file.unlink()
        child = python(site, "import clusterx")
        assert "Which cluster" in child.stdout
        assert "EOFError" in child.stderr
