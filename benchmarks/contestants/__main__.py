"""Times one call for each line of its input, and answers each with a line. Imports are over by then."""

import importlib
import json
import os
import sys
import time

# The tools print as they please.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
tool = importlib.import_module(f"{__package__}.{sys.argv[1]}")
for line in sys.stdin:
    name, arguments = json.loads(line)
    began = time.perf_counter()
    value = getattr(tool, name)(*arguments)
    print(json.dumps({"seconds": time.perf_counter() - began, "value": value}), file=answers, flush=True)
