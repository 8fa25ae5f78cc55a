"""`python -m tests.compatibility.record_sites FOLDER [SITE...]` saves a deferred stage of each scheduler.

Run it as root under `unshare --uts`: it renames its host to localhost, since jobs write theirs into their records.
"""

import contextlib
import io
import json
import os
import re
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from airflow.sdk.exceptions import TaskDeferred

from tests.compatibility.sites import SITES, connection_of
from tests.compatibility.task import POLICY, StateStore, context, first_event
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for


def record(site, target):
    def anonymous(content):
        for placeholder, place in site.places().items():
            content = content.replace(place.encode(), placeholder.encode())
        # iDDS makes up a token for each workflow.
        return re.sub(rb'(token\\": \\")[0-9a-f-]{36}', rb"\1removed", content)

    os.environ["AIRFLOW_CONN_STORED"] = connection_of(site)
    operator, store = site.operator(task_id="stage", conn_id="stored", jobs=site.jobs(), policy=POLICY), StateStore()
    with pytest.raises(TaskDeferred) as deferred:
        operator.execute(context(operator, store))
    trigger = json.dumps(dict(zip(("classpath", "kwargs"), deferred.value.trigger.serialize(), strict=True)))

    def event_of_both():
        event = first_event(json.loads(trigger))
        return {key for each in event["submissions"].values() for key in each.get("ended", ())} == both and event

    both = {"completed", "exit_code"}
    event = wait_for(event_of_both)
    stored = {"state_store": store, "trigger": json.loads(trigger), "event": event, "site": site.state()}
    target.mkdir(parents=True)
    for name, value in stored.items():
        (target / f"{name}.json").write_bytes(anonymous(json.dumps(value, indent=1).encode()) + b"\n")
    with tarfile.open(target / "files.tar.gz", "w:gz") as archive:
        for path in sorted(site.folder.rglob("*")):
            member = archive.gettarinfo(path, path.relative_to(site.folder).as_posix())
            content = anonymous(path.read_bytes()) if member.isfile() else b""
            member.uname, member.gname, member.size = "", "", len(content)
            member.linkname = anonymous(member.linkname.encode()).decode()
            archive.addfile(member, io.BytesIO(content))


def rename_host():
    if Path("/proc/self/ns/uts").readlink() == Path(f"/proc/{os.getppid()}/ns/uts").readlink():
        sys.exit("This would rename the machine. Run it directly under `unshare --uts`.")
    socket.sethostname("localhost")


if __name__ == "__main__":
    rename_host()
    for name in sys.argv[2:] or SITES:
        with contextlib.ExitStack() as stack:
            site = SITES[name](Path(stack.enter_context(tempfile.TemporaryDirectory()), "site"))
            site.folder.mkdir()
            stack.enter_context(site.running(lambda stack=stack: stack.enter_context(SlurmRig())))
            record(site, Path(sys.argv[1], name))
