"""When polls come."""

import math

import pytest

from airflow_hpc_provider._core.engine.decide.poll_schedule import appointment, next_poll
from airflow_hpc_provider._core.engine.decide.progress import withdraw
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.model.submission import Submission

NOW = 1e9


def stage(age, looked_ago=0):
    submission = Submission(slots={0}, attempt=1, try_number=1, submitted_at=NOW - age, native_id="1")
    return Ledger(stage_name="s", scheduler="slurm", slots={0}, submissions=[submission], looked_at=NOW - looked_ago)


def wait(*ledgers, floor=2, polled_ago=0, hinted_at=math.inf, poll_seconds=0):
    site = Site(min_poll_interval=floor)
    times = [appointment(ledger, site, NOW, None, None, poll_seconds, len(ledgers)) for ledger in ledgers]
    return next_poll(times, floor, NOW - polled_ago, 0, hinted_at) - NOW


@pytest.mark.parametrize(("age", "gap"), [(0, 5), (120, 12), (86400, 30), (-3600, 5)])
def test_looks_slow_down_with_age_up_to_the_poll_interval(age, gap):
    assert wait(stage(age)) == gap


@pytest.mark.parametrize(("crowd", "gap"), [(400, 5), (1000, 12.5), (5000, 30)])
def test_a_crowd_of_young_stages_is_looked_at_less_often_unless_one_ends(crowd, gap):
    assert wait(*[stage(0)] * crowd) == gap
    assert wait(*[stage(0)] * crowd, hinted_at=NOW) == 2


def test_slow_polls_start_early_enough_to_end_within_the_poll_interval():
    assert wait(stage(86400), poll_seconds=3) == 24


def test_a_hint_brings_the_poll_forward_only_as_far_as_the_floor():
    assert wait(stage(120), hinted_at=NOW) == 2
    assert wait(stage(120), floor=60, hinted_at=NOW) == 60


def test_a_stage_that_another_process_has_just_looked_at_does_not_put_off_the_others():
    assert wait(stage(3600, looked_ago=60), floor=60, polled_ago=60) == 0
    assert wait(stage(3600, looked_ago=60), stage(3600), floor=60, polled_ago=60) == 0
    assert wait(stage(3600), floor=60, polled_ago=60) == 60


@pytest.mark.parametrize(("cancelled_ago", "gap"), [(0, 2), (100, 60)])
def test_only_a_fresh_cancel_goes_below_the_floor(cancelled_ago, gap):
    ledger = stage(3600, looked_ago=200)
    withdraw(ledger, {0}, NOW - cancelled_ago)
    assert wait(ledger, floor=60) == gap
