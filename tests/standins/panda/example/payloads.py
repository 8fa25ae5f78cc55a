"""Functions that the stand-in's own tests ship to the grid."""

import subprocess


def square(x):
    return {"square": x * x}


def shell(command):
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    return {"code": done.returncode, "stdout": done.stdout}


def fail(reason):
    raise ValueError(reason)
