"""Requirements and environment files as people save them, and what is refused before anything is sent."""

from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.sources.freeze import Cluster, freeze
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.htcondor import HTCondorHook
from airflow_hpc_provider.hooks.local import LocalHook
from tests.files.trees import write

TEXT = 'numpy==2.1.0\nscikit-learn>=1.5\ntomli; python_version < "3.11"\n'
CONDA = "name: a\nchannels: [conda-forge]\ndependencies:\n  - python=3.10\n  - pip:\n    - -r in/more.txt\n"


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def frozen(defaults=None, **job):
        specs = job_specs([{"command": "true", **job}], defaults)
        return freeze(specs, Storage(tmp_path, None), Cluster(), lambda _: None, single=True)[0]

    return frozen


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        f"{TEXT}\x1a".encode(),
        "# für\n\n  tomli ;python_version<'3.11'\t\nScikit_Learn\u00a0>= 1.5  # via x\nNumPy \\\n  ==2.1.0".encode(),
        b"-r in/more.txt\n--requirement=requirements.txt\nnumpy==2.1.0\n",
    ],
)
def test_a_requirements_file_means_the_same_however_it_was_saved(frozen, data):
    write(Path(), {"in/more.txt": "-r ..\\in\\last.txt\n", "in/last.txt": TEXT})
    Path("requirements.txt").write_bytes(data)
    job = frozen(requirements=Path("requirements.txt"))
    assert job.definition.recipe.packages.requirements == TEXT
    assert job.digest == frozen(requirements=TEXT.splitlines()).digest == frozen(requirements=TEXT).digest


def test_hashes_constraints_options_and_defaults_are_kept(frozen):
    write(
        Path(), {"r.txt": "-i https://x.example/simple --pre\n-c c.txt\nb==1 \\\n  --hash=sha256:ab\n", "c.txt": "C<2"}
    )
    packages = frozen(
        {"requirements": "r.txt"}, requirements=["-e git+https://x.example/a@v1"]
    ).definition.recipe.packages
    assert packages.requirements.splitlines() == [
        *("--index-url https://x.example/simple", "--pre"),
        *("b==1 --hash=sha256:ab", "git+https://x.example/a@v1"),
    ]
    assert packages.constraints == "c<2\n"


def test_what_is_installed_counts_in_the_digest_and_a_password_does_not(frozen):
    def digest(password="a", version=1, wheel="1"):
        write(Path(), {"m-1-py3-none-any.whl": wheel})
        index = f"-i https://me:{password}@x.example/simple"
        return frozen(requirements=[index, f"a=={version}", "./m-1-py3-none-any.whl"]).digest

    write(Path(), {"empty.txt": "# none yet\n"})
    assert digest() == digest(password="b")
    assert len({digest(), digest(version=2), digest(wheel="2"), frozen().digest}) == 4
    assert frozen(requirements="empty.txt").digest == frozen(requirements=[]).digest == frozen().digest


def test_an_environment_file_means_the_same_whatever_its_name(frozen):
    write(Path(), {"in/more.txt": TEXT, "a.yml": CONDA})
    other = CONDA.replace("name: a", "# mine\nprefix: C:\\envs\\b").replace("\n", "\r\n")
    Path("b.yml").write_bytes(other.encode("utf-16"))
    packages = frozen(conda="b.yml").definition.recipe.packages
    assert (packages.conda, packages.requirements) == (
        '{"channels": ["conda-forge"], "dependencies": ["pip", "python=3.10"]}',
        TEXT,
    )
    assert frozen(conda="a.yml").digest == frozen(conda="b.yml").digest


@pytest.mark.parametrize(
    ("field", "content", "message"),
    [
        ("requirements", b"numpy\npandas=2.2\n", "'pandas=2.2' in line 2 of f.txt is not a requirement.*pandas==2.2.3"),
        ("requirements", b"pip install numpy", "is not a requirement"),
        ("requirements", b"-e .", "not a wheel or a source archive.*source_dir"),
        ("requirements", b"x @ file:///tmp/build/work", "not a wheel or a source archive"),
        ("requirements", b"dist/x-1-py3-none-any.whl", "is not there.*on the worker"),
        ("requirements", b"--user", "cannot be used. The options are"),
        ("requirements", b"-f wheels", "is a relative path"),
        ("requirements", b"-r gone.txt", "'gone.txt' cannot be read: No such file"),
        ("requirements", b"--index https://me:pw/x@x.example", r"^(?!.*pw).*https://\*\*\*@x.example"),
        ("requirements", "# café\nnumpy".encode("cp1252"), "is not UTF-8. Save it as text"),
        ("requirements", b"#" * 2**23, "is larger than 4"),
        ("conda", b"dependencies:\n\t- numpy", "is not YAML.* in line 2"),
        ("conda", b"numpy=2.1\n", "has no list of dependencies"),
        ("conda", b"dependencies:\n  - numpy: 2.1", "dependencies in the conda file f.txt has something other"),
        ("conda", b"dependencies: [a]\nvariables: {a b: c}", "not a variable's name"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_with_its_remedy(frozen, field, content, message):
    Path("f.txt").write_bytes(content)
    with pytest.raises(InvalidStage, match=message):
        frozen(**{field: "f.txt"})


def test_no_shared_folder_or_too_many_environments_are_refused(make_hook, tmp_path):
    job, extra = {"command": "true", "requirements": "a"}, {"work_dir": str(tmp_path / "w")}
    pool = make_hook(HTCondorHook, {"conn_type": "htcondor", "extra": {**extra, "shared_folder": False}})
    with pytest.raises(InvalidStage, match=r"cannot have requirements or conda.*Put the packages in the job's image"):
        pool.submit_stage("s", [job])
    with pytest.raises(InvalidStage, match="need 21 environments"):
        make_hook(LocalHook, {"conn_type": "local", "extra": extra}).submit_stage(
            "s", [{**job, "setup": f"n={number}"} for number in range(21)]
        )
    assert not (tmp_path / "w").exists()
