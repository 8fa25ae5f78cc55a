from dataclasses import replace

import pytest

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.gridengine import options
from airflow_hpc_provider._core.schedulers.gridengine.settings import GridEngineSettings
from airflow_hpc_provider.exceptions import InvalidStage

GB = 1024**3
SITE = GridEngineSettings()


def words(header, request, site=SITE):
    return " ".join(options.arguments(header or (), request, site))


def test_resources_go_by_the_sites_names():
    request = Request(cpus=4, memory=8 * GB, walltime=90, gpus=1, queue="q", account="lab", options={"notify": True})
    assert words(None, request) == "-hard -l h_vmem=2048M -l h_rt=90 -l gpu=1 -q q -P lab -pe smp 4 -notify"
    site = GridEngineSettings(parallel_environment="omp", memory_resource="mem", memory_per_slot=False)
    assert words(None, Request(cpus=4, memory=8 * GB), site) == "-hard -l mem=8192M -pe omp 4"


@pytest.mark.parametrize(
    ("script", "given"),
    [
        (("#$ -pe mpi 4 -l h_vmem=1G,h_rt=1::", "#$ -soft -l h_rt=5"), {}),
        (None, {"pe": "mpi 4", "l": {"h_vmem": "1G", "h_rt": "1::"}}),
    ],
)
def test_limits_stay_as_spelled_until_a_retry_raises_them(script, given):
    header, request = options.admit(script, Request(options=given), SITE)
    assert (request.memory, request.walltime) == (4 * GB, 3600)
    assert "h_vmem=1024M" not in words(header, request)
    assert "-l h_vmem=2048M -l h_rt=7200" in words(header, replace(request, memory=8 * GB, walltime=7200))


def test_resources_override_directives():
    header, request = options.admit(("#$ -q a -pe mpi 8 -l h_rt=5 -N x",), Request(queue="b", cpus=2, walltime=9), SITE)
    assert header[0].split() == ["#$", "-l", "h_rt=5", "-N", "x"]
    assert words(header, request) == "-hard -l h_rt=9 -q b -pe smp 2"


@pytest.mark.parametrize(
    ("script", "given", "remedy"),
    [
        (("#$ -sync y",), {}, "already waits"),
        (None, {"t": "1-5"}, "one job for each"),
        (None, {"N": "a\nb"}, "one line"),
        (None, {"l h_rt": "5"}, "qsub's options"),
    ],
)
def test_what_would_break_the_watch_is_refused(script, given, remedy):
    with pytest.raises(InvalidStage, match=remedy):
        options.admit(script, Request(options=given), SITE)
