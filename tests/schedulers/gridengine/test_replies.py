"""replies/ holds what Grid Engine 8.1.9 printed, less the variables. Univa's forms are modelled on public samples."""

from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.schedulers.gridengine import replies
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable

QSTAT, QACCT = ((Path(__file__).with_name("replies") / name).read_text() for name in ("qstat.txt", "qacct.txt"))
UNIVA = f"""<?xml version='1.0'?>
<job_info xsi:schemaLocation="file:///uge/qstat.xsd">
  <queue_info>
    <job_list state="running">
      <JB_job_number>7</JB_job_number><JB_name>own</JB_name><state>r</state>
      <JAT_start_time>2026-01-02T03:04:05.678</JAT_start_time><jclass_name></jclass_name><slots>4</slots>
    </job_list>
  </queue_info>
  <job_info></job_info>
</job_info>
{replies.DETAILS}
<detailed_job_info xmlns:xsd="http://www.univa.com">
  <djob_info>
    <JB_job_number>7</JB_job_number>
    <JB_script_file>/a &amp; b/launch.sh</JB_script_file>
    <JB_env_list><job_sublist><VA_variable>PS1</VA_variable><VA_value>\x1b[0m</VA_value></job_sublist></JB_env_list>
  </djob_info>
</detailed_job_info>"""


def said(text, code=0, err=""):
    return Reply(code, text.encode(), err)


def test_listing_gives_states_tasks_and_reasons():
    rows = replies.queue_rows(said(f"Quota: 12 of 99\n{QSTAT}"))
    assert [(row.id, row.label, row.observation.state, row.elements, row.stuck) for row in rows] == [
        ("30", "a", "running", [1], None),
        ("30", "a", "running", [2], None),
        ("34", "e", "running", None, None),
        ("32", "s.sh", "queued", None, None),
        ("31", "s.sh", "queued", None, "rejected"),
        ("30", "a", "queued", [3, 4, 6, 7, 8, 9], None),
        ("33", "d", "queued", None, None),
    ]
    notes = {row.id: row.observation.note for row in rows}
    assert notes["34"] == "has been suspended"
    assert notes["32"].startswith('cannot run in PE "smp"')
    assert notes["31"].endswith('Eqw: can\'t open output file "/nonexistent/x": No such file or directory')


def test_univas_listing_is_read():
    (row,) = replies.queue_rows(said(UNIVA))
    assert (row.id, row.label, row.observation.state) == ("7", "/a & b/launch.sh", "running")


@pytest.mark.parametrize(
    ("words", "state"), [("t Rr hr dr dRr S T Rs N P", "running"), ("hRq Rq hRqw w", "queued"), ("X zz", "unknown")]
)
def test_states(words, state):
    for word in words.split():
        assert replies.queue_rows(said(UNIVA.replace(">r<", f">{word}<")))[0].observation.state == state, word


@pytest.mark.parametrize("text", ["", "502 Bad Gateway", QSTAT[:900], QSTAT[:-200], UNIVA.replace(">7<", "><")])
def test_part_of_a_listing_is_no_listing(text):
    with pytest.raises(UnreadableReply):
        replies.queue_rows(said(text))


def test_accounting_gives_endings_and_usage_of_our_jobs_alone():
    rows = replies.history_rows(said(QACCT), dict.fromkeys(["2", "8", "9"], "label"))
    assert [(row.id, row.observation.state, row.cores) for row in rows] == [
        ("2", "timeout", 1),
        ("8", "exit_code", 1),
        ("9", "cancelled", 2),
    ]
    assert (rows[1].cpu_seconds, rows[1].peak_memory_bytes // 1024**2) == (0.132, 141)


@pytest.mark.parametrize(
    ("lines", "states"),
    [
        ("failed 46 : execd enforced h_vmem limit", ["out_of_memory"]),
        ("failed 44 : execd enforced h_rt limit", ["timeout"]),
        ("failed 37 : qmaster enforced h_rt, h_cpu, or h_vmem limit\nmaxvmem 2.1G", ["out_of_memory"]),
        ("failed 100 : assumedly after job\nmaxvmem 1.1G", ["cancelled"]),
        ("failed 100 : assumedly after job\nru_wallclock 601.250", ["timeout"]),
        ("failed 19 : before writing exit_status", ["node_failure"]),
        ("failed 25 : rescheduling", []),
        ("failed 0\npe_taskid 1.node2", []),
    ],
)
def test_other_releases_records(lines, states):
    record = f"jobnumber 5\nslots 2\nexit_status 137\ncategory -l h_rt=600,h_vmem=1G\n{lines}\n"
    assert [row.observation.state for row in replies.history_rows(said(record), {"5": "label"})] == states


def test_missing_accounting_is_told_from_an_empty_one_and_from_an_outage():
    assert replies.history_rows(said("", 127, "bash: qacct: command not found\n"), {}) is None
    assert replies.history_rows(said("", 1, "/sge/accounting: No such file or directory\n"), {}) == []
    with pytest.raises(ClusterUnreachable):
        replies.history_rows(said("", 1, "error: commlib error: got select error"), {})
