"""The built wheel, away from the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # By way of the source archive, so that it is checked too.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]


def test_wheel_holds_every_file_of_the_package(unpacked):
    files = (path for path in (ROOT / "airflow_hpc_provider").rglob("*") if path.is_file())
    for path in files:
        if "__pycache__" not in path.parts:
            assert (unpacked / path.relative_to(ROOT)).read_bytes() == path.read_bytes()


def test_demo_runs_from_the_wheel_and_falls_back_to_local(unpacked, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for program in (*Path("/usr/bin").iterdir(), *Path("/bin").iterdir()):
        if program.name != "sbatch" and not (tools / program.name).is_symlink():
            (tools / program.name).symlink_to(program)
    assert not shutil.which("sbatch", path=tools)
    env = {**os.environ, "PYTHONPATH": str(unpacked), "PATH": str(tools), "HOME": str(tmp_path)}
    demo = [sys.executable, "-m", "airflow_hpc_provider.demo"]
    ran = subprocess.run(demo, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "Scheduler: Local" in ran.stdout
    assert "The best job is x12, with the objective 3." in ran.stdout


def test_all_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Only the OpenLineage provider calls the code that imports its client.
    given = {*sys.stdlib_module_names, "airflow", "airflow_hpc_provider", "openlineage"}
    distributions, undeclared = metadata.packages_distributions(), set()
    for path in (ROOT / "airflow_hpc_provider").rglob("*.py"):
        if path.parent.name == "remote" or path.parent.parent.name == "remote":
            continue
        lines = project["dependencies"] + project["optional-dependencies"].get(path.parent.name, [])
        declared = {re.match(r"[\w-]+", line)[0] for line in lines}
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) else []
            for top in {module.partition(".")[0] for module in modules} - given:
                if declared.isdisjoint(name.lower().replace("_", "-") for name in distributions.get(top, ())):
                    undeclared.add((top, path.name))
    assert undeclared == set()
