import pytest

from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.schedulers.bohrium.order import Options
from airflow_hpc_provider._core.schedulers.bohrium.scheduler import BohriumScheduler
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings, address_of
from airflow_hpc_provider._provider import get_provider_info
from airflow_hpc_provider.exceptions import InvalidStage
from tests.conftest import EXAMPLES

SITE = {"project_id": 1, "image": "images.example.org/a:1", "machine_type": "c2_m4_cpu, c8_m16_cpu"}


def scheduler(host="127.0.0.1", password="key", **extras):
    return BohriumScheduler(Endpoint("b", host=host, password=password, extra={**SITE, **extras}))


@pytest.mark.parametrize(
    ("extras", "request_", "message"),
    [
        ({"project_id": None}, {}, "Set project_id"),
        ({"image": None}, {}, "Set resources.image"),
        ({"machine_type": None}, {}, "needs a machine type"),
        ({}, {"account": "physics"}, "number of the project"),
        ({}, {"image": "ubuntu"}, "full address"),
        ({}, {"queue": "gpu"}, "no queues"),
        ({}, {"cpus": 3, "tasks_per_node": 3}, "has 9 core"),
        ({}, {"memory": 17 * 1024**3}, "No machine type among c2_m4_cpu, c8_m16_cpu"),
        ({"machine_type": "special"}, {"cpus": 2}, "No machine type among special"),
        ({"machine_type": "1 * NVIDIA V100_32g"}, {"gpus": 2}, "2 GPU"),
        ({"machine_type": "1 * NVIDIA V100_32g"}, {"gpus": 1, "cpus": 8}, "ask for neither"),
        ({}, {"options": {"disc_size": 5}}, "Did you mean 'disk_size'"),
        ({}, {"options": {"log_files": "../x"}}, "outside the job's working folder"),
    ],
)
def test_job_that_cannot_run_is_refused(extras, request_, message):
    with pytest.raises(InvalidStage, match=message):
        scheduler(**extras).admit(FrozenJob("j", 0, 0, "", Request(**request_)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"password": None}, "no access key"),
        ({"password": "s3cret\nline"}, "one word"),
        ({"host": "https://127.0.0.1/?accessKey=s3cret"}, "no credentials or query"),
        ({"host": "ftp://127.0.0.1"}, "http"),
        ({"storage_url": "https://me:s3cret@127.0.0.1"}, "storage_url"),
        ({"results_dir": "s3://bucket/x"}, "download_to"),
        ({"api_version": "v3"}, "'v1' or 'v4'"),
    ],
)
def test_bad_connection_is_refused_without_quoting_secrets(fields, message):
    with pytest.raises(InvalidStage, match=message) as caught:
        scheduler(**fields)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "address"),
    [
        ({}, "https://open.bohrium.com"),
        ({"host": "https://api.example.org/openapi/"}, "https://api.example.org"),
        ({"host": "127.0.0.1", "schema": "http", "port": 81}, "http://127.0.0.1:81"),
    ],
)
def test_host_may_be_a_name_or_a_url(fields, address):
    assert address_of(Endpoint(**fields)) == address


def test_job_page_has_a_default():
    assert scheduler().site.job_url == "https://bohrium.dp.tech/jobs/detail/{id}"
    assert scheduler(job_url="https://example.org/{id}").site.job_url == "https://example.org/{id}"


def test_form_and_docs_cover_every_setting():
    page = (EXAMPLES.parent / "docs/schedulers/bohrium.md").read_text()
    (form,) = (each for each in get_provider_info()["connection-types"] if each["connection-type"] == "bohrium")
    assert set(form["conn-fields"]) == {*BohriumSettings.model_fields, *Site.model_fields}
    assert [name for name in (*BohriumSettings.model_fields, *Options.model_fields) if f"`{name}`" not in page] == []
