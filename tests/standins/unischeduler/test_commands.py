import re
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.standins import CLEAN_PATH
from tests.standins.unischeduler import PROFILES, Quirks, UniSchedulerStandIn


@pytest.fixture
def cluster(request):
    with UniSchedulerStandIn(getattr(request, "param", None)) as cluster:
        yield cluster


@pytest.fixture
def sh(cluster, tmp_path):
    def run(line, stdin=""):
        command = ["sh", "-c", f"{cluster.login_setup}; {line}"]
        env = {"PATH": CLEAN_PATH, "SECRET": "s3"}
        return subprocess.run(command, input=stdin, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


def rows(reply):
    return [line.split() for line in reply.stdout.splitlines()[1:]]


@pytest.mark.parametrize("cluster", PROFILES.values(), ids=PROFILES, indirect=True)
def test_script_runs_under_its_directives(cluster, sh, tmp_path):
    script = "#!/bin/bash\n#BSUB -o %J.out\n#JSUB -o no\n#JSUB -J lost\n"
    script += 'echo "$JH_JOBNAME|$JH_HOSTS|$SECRET"; exit 3'
    reply = sh("jsub -J mine -n 4 -R 'span[ptile=2]' -cwd made", script)
    assert "Repeated argument <-J lost>" in reply.stdout
    assert "Job <101>" in reply.stdout
    cluster.wait_until_idle()
    first, *summary = (tmp_path / "made/101.out").read_text().splitlines()
    assert first == "mine|node1 2 node2 2|" + "s3" * cluster.quirks.inherits_environment
    assert "Resource usage summary:" in summary
    assert cluster.jobs["101"].exit_code == 3
    assert [row[2] for row in rows(sh("jjobs -a -w 101"))] == ["EXIT"] * (cluster.quirks.gone != "header")
    cluster.forget()
    assert "Job <9> is not found" in sh("jjobs 9 101").stderr
    assert not sh("jhist -a -l 101").stdout
    assert "Status <EXIT>" in re.sub("\n {21}", "", sh("jhist -a -l -n 0 -S 2000-01-01,2999-01-01").stdout)


def test_what_the_manual_does_not_allow_is_refused(cluster, sh):
    for options in ["-W 1:30", "-M 1G", "-q none", "-J 'a[0-3]'", "-J 'a[1-5001]'", "-J 'a[1-9]%2'", "-json"]:
        assert sh(f"jsub {options} true").returncode == 255, options
    assert sh("jsub", "#!/bin/sh\n#JSUB -W 5\ntrue").returncode == 255
    assert "4096" in sh("jsub", "#" + "é" * 2048).stderr
    assert sh("jjobs -noheader").returncode == 255
    assert not cluster.submissions()
    assert sh("jsub", "#" * 4096).returncode == 0


def test_pending_elements_share_a_row(cluster, sh, tmp_path):
    cluster.slots = 1
    sh("jsub -J 'long-array-name[1-4]' -n 2 -hosts 2 'touch $JH_ARRAY_JOBINDEX; sleep 300'")
    cluster.wait_until((tmp_path / "1").exists)
    sh("jctrl kill '101[3]'")
    assert sh("""jjobs -o "jobid stat exec_host job_name delimiter='|'" """).stdout.splitlines()[1:] == [
        "101|RUN|node1:node2|long-array-name[1]",
        "101|PEND|-|long-array-name[2,4]",
    ]
    running, continuation, _ = rows(sh("jjobs"))
    assert (running[6], continuation) == ("*y-name[1]", ["node2"])
    assert rows(sh("jjobs -a -A"))[0][3:8] == ["4", "2", "0", "1", "1"]
    cluster.quirks = replace(cluster.quirks, index_in_id=True)
    assert rows(sh("JH_JJOBS_FORMAT=jobid jjobs")) == [["101[1]"], ["101[2,4]"]]
    sh("jctrl kill 0")
    cluster.wait_until_idle()


def test_limits_end_a_job_even_if_it_exits_with_zero(cluster, sh):
    cluster.minute = 0.3
    sh("jsub -W 1", "trap 'exit 0' TERM; sleep 300 & wait")
    sh("jsub -M 20", "#!/bin/bash\nx=$(head -c 30000000 /dev/zero | tr '\\0' x); sleep 300; echo ${#x}")
    cluster.wait_until_idle()
    assert [job.cause for job in cluster.jobs.values()] == ["timeout", "memory"]
    assert [row[2] for row in rows(sh("jjobs -a"))] == ["EXIT", "EXIT"]


def test_no_process_outlives_its_job_or_the_cluster(tmp_path):
    daemon = "(env -i setsid sh -c 'echo $$ >{0}.new; mv {0}.new {0}; exec sleep 300' &); "
    daemon += "until [ -e {0} ]; do sleep 0.05; done"
    with UniSchedulerStandIn(Quirks()) as cluster:
        for command in (daemon.format("ends"), daemon.format("stays") + "; sleep 300"):
            subprocess.run([cluster.bin / "jsub", command], cwd=tmp_path, check=True)
        cluster.wait_until(lambda: cluster.jobs["101"].succeeded and (tmp_path / "stays").exists())
        ends, stays = (int(Path(tmp_path, name).read_text()) for name in ("ends", "stays"))
        assert (psutil.pid_exists(ends), psutil.pid_exists(stays)) == (False, True)
    assert not psutil.pid_exists(stays)


def test_requeue_gives_time_to_clean_up_and_keeps_the_id(cluster, sh, tmp_path):
    cluster.kill_grace = 60
    log = tmp_path / "log"
    sh("jsub", "trap 'sleep 0.2; echo term >>log; exit' TERM; sleep 300 & echo run >>log; wait")
    cluster.wait_until(log.exists)
    sh("jctrl requeue 101")
    cluster.wait_until(lambda: log.read_text() == "run\nterm\nrun\n")
    assert list(cluster.jobs) == ["101"]


def test_submission_faults_look_alike_but_differ(cluster, sh):
    cluster.hold()
    errors = set()
    for fault, accepted in [("lost_request", 0), ("lost_reply", 1), ("late", 1)]:
        cluster.arm(fault)
        errors.add(sh("jsub", "true").stderr)
        assert len(cluster.live_jobs()) == accepted
    assert len(errors) == cluster.deliver_late() == 1
    cluster.cap(2)
    assert "limit" in sh("jsub true").stderr
    assert (cluster.calls["jsub"], len(cluster.submissions())) == (4, 2)
    cluster.release()
    cluster.wait_until(lambda: all(job.succeeded for job in cluster.jobs.values()))
