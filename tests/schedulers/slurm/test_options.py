"""What goes on sbatch's command line, with no cluster."""

from dataclasses import replace

import pytest

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.slurm import options
from airflow_hpc_provider.exceptions import InvalidStage

GB = 1024**3


def admitted(script, **resources):
    return options.admit(script and options.SYNTAX.header(script.encode()), Request(**resources))


@pytest.mark.parametrize(
    ("script", "resources", "doubled"),
    [
        (None, {"options": {"mem": "1G"}}, ["--mem=2048M"]),
        (None, {"memory": 9 * GB, "options": {"mem_per_cpu": 512}}, ["--mem-per-cpu=1024M"]),
        (None, {"cpus": 4, "options": {"mem-per-c": "1G"}}, ["--cpus-per-task=4", "--mem-per-cpu=2048M"]),
        (None, {"gpus": 2, "options": {"mem-per-gpu": "1G"}}, ["--mem-per-gpu=2048M", "--gres=gpu:2"]),
        (None, {"options": {"time": "10:00"}}, ["--time=20"]),
        (None, {"options": {"mem": 0}}, ["--mem=0"]),
        ("#SBATCH -n 8 -N2 --mem-per-cpu 1G -t 1-0", {}, ["--mem-per-cpu=2048M", "--time=2880"]),
        ("#SBATCH --mem-per-cpu=1G", {"memory": 3 * GB}, ["--mem=6144M"]),
    ],
)
def test_retry_raises_a_resource_in_the_spelling_that_was_used(script, resources, doubled):
    header, request = admitted(script, **resources)
    raised = replace(request, memory=2 * (request.memory or 0) or None, walltime=2 * (request.walltime or 0) or None)
    assert list(options.arguments(header, raised)) == doubled


@pytest.mark.parametrize(
    ("script", "memory"),
    [("#SBATCH -n 8 -N2 -c3 --mem-per-cpu 1G", 12), ("#SBATCH --gres=gpu:a100:4 --mem-per-gpu=2G", 8)],
)
def test_memory_is_counted_for_the_node_and_the_script_keeps_its_own_words(script, memory):
    header, request = admitted(script)
    assert (header, request.memory, list(options.arguments(header, request))) == ((script,), memory * GB, [])


@pytest.mark.parametrize(
    ("script", "resources", "left", "words"),
    [
        ('-J "dry -new run" -n 4 # -n 5', {"tasks_per_node": 2}, '-J "dry -new run" # -n 5', ["--ntasks-per-node=2"]),
        ("--gpus-per-n=2 --qos=low", {"gpus": 0}, "--qos=low", []),
        ("--gres=gpu:2,tmp:9G", {"gpus": 1}, "", ["--gres=gpu:1,tmp:9G"]),
        ("-G 2", {"gpus": 1, "options": {"gres": "gpu:a100:3"}}, "", ["--gres=gpu:a100:3"]),
        ("-p a", {"queue": "b", "options": {"part": "c"}}, "", ["--partition=c"]),
        ("-c 2\n#SBATCH hetjob\n#SBATCH -c 4", {"cpus": 1}, "#SBATCH hetjob #SBATCH -c 4", ["--cpus-per-task=1"]),
    ],
)
def test_resources_and_options_replace_every_other_spelling(script, resources, left, words):
    header, request = admitted(f"#SBATCH {script}", **resources)
    assert " ".join(header).split()[1:] == left.split()
    assert list(options.arguments(header, request)) == words


@pytest.mark.parametrize(
    ("script", "given", "said"),
    [
        ("#SBATCH -W", {}, "--wait cannot be used"),
        ("#SBATCH --test", {}, "--test-only cannot be used"),
        ("#SBATCH -M all", {}, "Name the clusters"),
        (None, {"arr": "1-4"}, "cannot set Slurm's --array"),
        (None, {"x": 1}, "long options"),
        (None, {"qos": "a\nb"}, "one line"),
    ],
)
def test_what_cannot_be_watched_is_refused_in_any_spelling(script, given, said):
    with pytest.raises(InvalidStage, match=said):
        admitted(script, options=given)
