"""Installs what only the benchmarks need, apart from the project's own environment."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_HOME = ROOT / ".venv-bench"
_UV = Path(sys.executable).with_name("uv")


def peers_python():
    """An interpreter that has the peers, and no Airflow."""
    return _programs("peers") / "python"


def snakemake():
    return _programs("snakemake") / "snakemake"


def learning_python():
    return _programs("learning") / "python"


def _programs(name):
    folder = _HOME / name
    venv = [_UV, "venv", "-q", "--python", sys.executable, folder]
    _install(folder, f"{name}.txt", ["--python", folder / "bin" / "python"], first=venv)
    return folder / "bin"


def celery_path():
    """A folder for PYTHONPATH, which adds Celery and the database drivers to this interpreter."""
    folder = _HOME / "celery"
    _install(folder, "celery.txt", ["--python", sys.executable, "--target", folder])
    return folder


def _install(folder, pins, where, first=None):
    pins = Path(__file__).with_name(pins)
    stamp, wanted = folder / "installed", f"{folder}\n{sys.version}\n{pins.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(folder, ignore_errors=True)
    if first:
        subprocess.run(first, check=True)
    subprocess.run([_UV, "pip", "install", "-q", "--no-deps", "--compile-bytecode", *where, "-r", pins], check=True)
    stamp.write_text(wanted)
