"""What a site's login offers: real module systems, and conda."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONDA = ROOT / ".venv-conda/bin/conda"
STARTS = {"Lmod": ROOT / ".venv-lmod/lmod/lmod/init/profile", "Environment Modules": Path("/etc/profile.d/modules.sh")}


def modules(system, folder):
    """Profile lines that start `system`, with the modules compiler and solver, whose program is `solve`."""
    assert STARTS[system].exists(), f"{system} is missing: run make setup"
    (folder / "modulefiles/solver").mkdir(parents=True)
    (folder / "modulefiles/compiler").write_text("#%Module\nsetenv COMPILER cc\n")
    for version in ("1.0", "2.0"):
        programs = folder / f"solver-{version}"
        programs.mkdir()
        (programs / "solve").write_text(f"#!/bin/sh\necho solved by {version}\n")
        (programs / "solve").chmod(0o755)
        text = f"#%Module\nsetenv FLAVOUR {version}\nprepend-path PATH {programs}\n"
        (folder / "modulefiles/solver" / version).write_text(text)
    return f". {STARTS[system]}\nexport MODULEPATH={folder}/modulefiles\n"


def conda_environment(env):
    """Activating it sets FLAVOUR, and offers python-of-env."""
    for folder in ("conda-meta", "bin", "etc/conda/activate.d"):
        (env / folder).mkdir(parents=True)
    (env / "conda-meta/history").touch()
    (env / "bin/python-of-env").symlink_to(sys.executable)
    (env / "etc/conda/activate.d/flavour.sh").write_text("false\nexport FLAVOUR=activated\n")
