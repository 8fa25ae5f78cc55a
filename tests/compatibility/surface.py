"""The public interface, one line a fact. `python -m tests.compatibility.surface` adds new facts to the snapshot."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import airflow_hpc_provider
from airflow_hpc_provider import exceptions, testing
from airflow_hpc_provider._airflow.cli.definition import commands
from airflow_hpc_provider._airflow.display import xcom
from airflow_hpc_provider._core.model import outcomes, specs
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider._provider import get_provider_info
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult, StageStatus

SNAPSHOT = Path(__file__).with_name("surface.txt")
HOOK_METHODS = (
    "__init__ run_stage submit_stage check_stage_status get_stage_results cancel_stage check_status cancel_job "
    "add_jobs as_completed submit_job list_stages plan "
    "test_connection"
)
DECLARED = {
    "Job": specs.JobSpec,
    "Job.inputs": specs.InputSpec,
    "Job.outputs": specs.OutputSpec,
    "Resources": specs.ResourcesSpec,
    "Policy": specs.PolicySpec,
}


def parameters(name, function):
    yield name
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f"at {position}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.name != "self":
            yield f"{name}({each.name}{default}) {place}"


def schedulers():
    from airflow_hpc_provider.hooks.base import BaseHpcHook
    from airflow_hpc_provider.operators.base import BaseHpcOperator
    from airflow_hpc_provider.sensors.base import BaseHpcSensor
    from airflow_hpc_provider.sensors.files import ClusterFileSensor

    yield from parameters("operator", BaseHpcOperator.__init__)
    yield from parameters("sensor", BaseHpcSensor.__init__)
    yield from parameters("sensors.files.ClusterFileSensor", ClusterFileSensor.__init__)
    yield from parameters("sweep.sweep_dag", pkgutil.resolve_name("airflow_hpc_provider.sweep.sweep_dag"))
    for method in HOOK_METHODS.split():
        yield from parameters(f"hook.{method}", getattr(BaseHpcHook, method))
    info = get_provider_info()
    yield f"trigger {pkgutil.resolve_name('airflow_hpc_provider.triggers.sensing.SensorTrigger').__name__}"
    yield from (f"@task.{each['name']}" for each in info["task-decorators"])
    yield from (f"executor {name}" for name in info["executors"] if pkgutil.resolve_name(name))
    for entry in info["connection-types"]:
        name = entry["connection-type"]
        prefix = entry["hook-class-name"].rpartition(".")[2].removesuffix("Hook")
        for kind in ("Hook", "Operator", "Trigger"):
            found = getattr(importlib.import_module(f"airflow_hpc_provider.{kind.lower()}s.{name}"), prefix + kind)
            yield f"{found.__module__}.{found.__name__}"
            if kind == "Hook":
                yield f"connection {name} is by default {found.default_conn_name}"
        sensor = pkgutil.resolve_name(f"airflow_hpc_provider.sensors.{name}.{prefix}JobSensor")
        yield from parameters(f"{sensor.__module__}.{sensor.__name__}", sensor.__init__)
        yield from (f"connection {name} has {field}" for field in entry["conn-fields"])
        for field in (
            each for model in SCHEDULERS[name].settings for each in model.model_fields.values() if each.title
        ):
            yield from (f"connection {name} has {alias}" for alias in getattr(field.validation_alias, "choices", ()))


def types():
    yield from (f"airflow_hpc_provider.{name}" for name in airflow_hpc_provider.__all__)
    for name in exceptions.__all__:
        yield from (f"exceptions.{name} is a {base.__name__}" for base in getattr(exceptions, name).__mro__[1:-2])
    for name, model in DECLARED.items():
        for field, info in model.model_fields.items():
            yield f"{name}.{field}" + (f" = {info.default!r}" if isinstance(info.default, str | int | float) else "")
    yield from (f"reason {reason}" for reason in outcomes.REASONS)
    yield from (f"reason {reason} is retried" for reason in outcomes.RETRIED_BY_DEFAULT)
    for method in ("connection", "run"):
        yield from parameters(f"testing.SlurmCluster.{method}", getattr(testing.SlurmCluster, method))


def xcoms():
    for model in (StageExecutionResult, JobStatus, StageStatus, airflow_hpc_provider.PlannedSubmission):
        yield from (f"{model.__name__}.{field}: {info.annotation}" for field, info in model.model_fields.items())
    job = JobStatus(job_id="s_a_0", name="a", status="completed", objectives=1)
    result = StageExecutionResult(stage_name="s", success=True, job_statuses=[job])
    for single in (True, False):
        values = xcom.side_values(Ledger(stage_name="s", scheduler="x", single=single), result)
        yield from (f"xcom {key}" for key in values)
        yield from (f"xcom {key}, single={single}: {values[key]}" for key in ("objectives", "results_details"))


def command_line():
    for group in commands():
        for command in group.subcommands:
            yield from (f"airflow {group.name} {command.name} {flag}" for arg in command.args for flag in arg.flags)


def surface():
    return {*schedulers(), *types(), *xcoms(), *command_line()}


def promised():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.touch()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))
