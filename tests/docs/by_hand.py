"""An example's plain functions, with neither Airflow nor the provider."""

import ast
import json
import subprocess

from tests.conftest import EXAMPLES


def functions_of(example):
    tree = ast.parse((EXAMPLES / f"{example}.py").read_text())
    plain = [each for each in tree.body if isinstance(each, ast.FunctionDef) and not each.decorator_list]
    return "\n".join(["from __future__ import annotations", *map(ast.unparse, plain)])


def by_hand(example, expression, folder, python="python3"):
    words = [python, "-c", f"{functions_of(example)}\nimport json; print(json.dumps({expression}))"]
    env = {"PATH": "/usr/bin:/bin", "HPC_REPORTS": folder / "reports", "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.run(words, cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout)
