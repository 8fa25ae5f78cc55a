from tests.chaos.campaign import run_campaign
from tests.operators.scenes import MARKS

pytestmark = MARKS


def test_short_chaos_leaves_no_duplicate_wrong_verdict_or_orphan(busy_airflow, busy_slurm, tmp_path):
    tally = run_campaign(busy_airflow, busy_slurm, tmp_path, jobs=125, faults=15, seed=6, upsets=False)
    assert (tally.duplicates, tally.wrong_verdicts, tally.orphans) == ([], [], [])
    assert tally.jobs >= 125
    assert tally.faults.total() >= 15
