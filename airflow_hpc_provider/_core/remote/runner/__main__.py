import json
import os
import sys

from .node import Node

root, run, settings = sys.argv[1:]
# Jobs get the variables that we got. Python may have added a locale to its own.
with open("/proc/self/environ", "rb") as file:
    given = {entry.partition(b"=")[0]: entry.partition(b"=")[2] for entry in file.read().split(b"\0")}
os.environb.pop(b"LC_CTYPE", None)
os.environb.update({key: value for key, value in given.items() if key == b"LC_CTYPE"})
Node(root, run, os.environ.get("SLURM_NODEID", "0"), json.loads(settings)).serve()
