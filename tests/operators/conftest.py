import concurrent.futures
import time

import pytest

pytest.register_assert_rewrite("tests.operators.scenes")

from tests.operators.scenes import AT_ONCE, Scene, story_of  # noqa: E402
from tests.rigs.busy_airflow import BusyAirflow  # noqa: E402
from tests.rigs.slurm import SlurmRig  # noqa: E402


@pytest.fixture(scope="package")
def busy_airflow(tmp_path_factory):
    with BusyAirflow(tmp_path_factory.mktemp("user"), env={"ONLY_IN_AIRFLOW": "secret"}) as rig:
        yield rig


@pytest.fixture(scope="package")
def busy_slurm():
    """Never reset, since many scenes use it at once."""
    with SlurmRig() as rig:
        yield rig


@pytest.fixture
def new_scene(busy_airflow, busy_slurm, tmp_path):
    """For tests that disturb all of Airflow or Slurm, and so run alone."""
    scenes = []

    def make():
        scenes.append(Scene(busy_airflow, busy_slurm, tmp_path))
        return scenes[-1]

    yield make
    busy_slurm.start_controller()
    busy_airflow.reset_triggerers()
    for scene in scenes:
        scene.close()


@pytest.fixture(scope="module")
def stories(request, busy_airflow, busy_slurm, tmp_path_factory):
    """Plays the module's selected `side_by_side` tests, and gives their futures by node id."""
    folder = tmp_path_factory.mktemp("scenes")

    def play(story):
        began, scene = time.monotonic(), Scene(busy_airflow, busy_slurm, folder)
        try:
            story(scene)
        except Exception as error:
            error.add_note(f"After {time.monotonic() - began:.0f} s. The task's log:\n{scene.log()[-6000:]}")
            raise
        finally:
            scene.close()

    items = [item for item in request.session.items if item.module is request.module and story_of(item)]
    pool = concurrent.futures.ThreadPoolExecutor(AT_ONCE)
    yield {item.nodeid: pool.submit(play, story_of(item)) for item in items}
    pool.shutdown(cancel_futures=True)
