"""Fails, with no Airflow running, when Airflow moves or renames something that is not public and that we use."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import airflow
import pytest
from airflow.sdk.api.datamodels._generated import TIRunContext
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.supervisor import InProcessSupervisorComms

from airflow_hpc_provider._airflow import compat


def module(name):
    return importlib.import_module(f"{compat.__name__}.{name}")


@pytest.mark.parametrize("name", [found.name for found in pkgutil.iter_modules(compat.__path__)])
def test_its_imports_are_still_there(name):
    module(name)


def test_task_history_reads_what_the_server_tells_a_worker():
    history = module("task_history")
    assert {"next_method", "xcom_keys_to_clear"} <= set(TIRunContext.model_fields)
    assert "_ti_context_from_server" in task_runner.RuntimeTaskInstance.__private_attributes__ | dict(
        task_runner.RuntimeTaskInstance.model_fields
    )
    told = TIRunContext.model_construct(next_method="execute_complete", xcom_keys_to_clear=["key"])
    ti = task_runner.RuntimeTaskInstance.model_construct(_ti_context_from_server=told, try_number=1)
    assert (history.may_have_jobs(ti), history.wiped_xcom_keys(ti)) == (True, ["key"])


@pytest.mark.parametrize("kind", [comms.CommsDecoder, InProcessSupervisorComms])
def test_supervisor_tells_a_worker_from_dag_test(monkeypatch, kind):
    supervisor = module("supervisor")
    assert "SUPERVISOR_COMMS" in task_runner.__annotations__
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", object.__new__(kind), raising=False)
    assert supervisor.is_supervised() == (kind is comms.CommsDecoder) != supervisor.runs_in_process()


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("GetTaskStates", "dag_id task_ids run_ids map_index"),
        ("TaskStatesResult", "task_states"),
        ("DeleteXCom", "key dag_id run_id task_id map_index"),
    ],
)
def test_supervisor_messages_have_the_fields_that_we_use(message, fields):
    assert set(fields.split()) <= set(getattr(module("supervisor"), message).model_fields)


def test_database_has_the_columns_that_we_query():
    database = module("database")
    for model in (database.TaskStateStoreModel, database.TaskInstance):
        place = database._place_columns(model)
        assert str(database.select(*database.key_columns(model), *place))
        scope = list(inspect.signature(database.TaskScope).parameters)
        assert scope[3 : 3 + len(place)] == ["map_index", "region_id"][: len(place)]


def test_listeners_tell_a_server_from_a_task_and_by_its_kind():
    from airflow.jobs.job import Job
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from airflow.jobs.triggerer_job_runner import TriggererJobRunner

    listeners = module("listeners")
    assert listeners.is_server(object.__new__(Job))
    assert not listeners.is_server(task_runner.TaskRunnerMarker())
    assert (SchedulerJobRunner.job_type, TriggererJobRunner.job_type) == (listeners.SCHEDULER, listeners.TRIGGERER)


def test_cli_process_sets_the_variable_that_airflow_reads():
    source = Path(airflow.__file__).with_name("sdk") / "execution_time" / "supervisor.py"
    assert module("cli_process")._CONTEXT in source.read_text()


def test_local_executor_overrides_methods_that_airflow_has():
    executor = module("local_executor")
    ours = [name for name, value in vars(executor._Remembering).items() if inspect.isfunction(value)]
    assert [name for name in ours if not hasattr(executor.AirflowLocalExecutor, name)] == []


def test_metrics_can_be_counted_and_timed_with_tags():
    for name in ("incr", "timing"):
        inspect.signature(getattr(module("metrics").stats, name)).bind("hpc.name", 1, tags={})


def test_masking_knows_what_airflow_hides():
    masking = module("masking")
    masking.mask_secret("abracadabra-7")
    assert masking.redacted("say abracadabra-7") == "say ***"
    assert "abracadabra-7" in masking.known()
    assert (masking.is_sensitive("api_key"), masking.is_sensitive("colour")) == (True, False)


def test_database_clears_tasks_as_airflow_does():
    database = module("database")
    assert list(inspect.signature(database.clear_task_instances).parameters)[:2] == ["tis", "session"]
    assert {"dag_run", "session"} <= set(inspect.signature(database.DBDagBag.get_dag_for_run).parameters)


def test_references_can_ask_which_instances_of_a_task_are_meant():
    ti = task_runner.RuntimeTaskInstance.model_construct(map_index=-1)
    assert module("references").relevant_map_indexes(ti, None) is None
    assert {"iter_references", "resolve"} <= set(vars(module("references").ResolveMixin))


def test_decorators_keep_their_class_and_their_partial_arguments():
    class Own(module("decorators").DecoratedFunction):
        pass

    made = Own(function=lambda a: a, operator_class=module("decorators").DecoratedOperator).partial(a=1).override(b=2)
    assert (type(made), made.kwargs["op_kwargs"], made.kwargs["b"]) == (Own, {"a": 1}, 2)
