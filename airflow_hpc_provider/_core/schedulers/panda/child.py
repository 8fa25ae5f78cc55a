"""The only place that loads iDDS and panda-client. It runs as a script, in a process of its own.

They take their servers and credentials from the environment, once, and change logging and warnings for the whole
process. Each line of standard input is a call, and is answered by a line. So when the worker dies, no more
than the call that was under way is made.
"""

import json
import os
import ssl
import sys
from typing import Any


def upload(path: str) -> Any:
    from pandaclient import Client

    return Client.putFile(path, useCacheSrv=True)


def submit_workflow(workflow: dict[str, Any]) -> Any:
    return _api().submit(_workflow(workflow), username=None, use_dataset_name=False)


def submit_work(workflow: dict[str, Any], work: dict[str, Any], limits: dict[str, Any]) -> Any:
    from idds.iworkflow.work import Work

    made = Work(workflow_context=_workflow(workflow)._context, map_results=True, **work)
    _assign(made, limits)
    # Work.submit() would answer None to a refusal and to a lost reply alike.
    return _api().submit_work(workflow["request_id"], made, use_dataset_name=False)


def _workflow(fields: dict[str, Any]) -> Any:
    from idds.iworkflow.workflow import Workflow

    workflow = Workflow(name=fields.pop("name"), service="panda", local=True, source_dir=".")
    # Its own packing would leave a readable copy in /tmp, so the sandbox is uploaded beforehand.
    workflow._context.remote_source_file = fields.pop("sandbox")
    workflow.prepared = True
    _assign(workflow, fields)
    return workflow


def _assign(target: object, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if not hasattr(target, name):
            raise AttributeError(f"this release of idds-workflow has no {name}")
        if value is not None:
            setattr(target, name, value)


def _api() -> Any:
    from idds.common.utils import json_dumps
    from pandaclient.idds_api import get_api

    return get_api(json_dumps, idds_host=os.environ.get("IDDS_HOST"), compress=True, manager=True)


def _trust(ca_file: str, ca_dir: str) -> None:
    """panda-client would trust a hashed folder alone: neither a file, nor the system's authorities."""
    default = ssl.create_default_context

    def context(*_: object, **__: object) -> ssl.SSLContext:
        made = default()
        made.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if ca_file or ca_dir:
            made.load_verify_locations(ca_file or None, ca_dir or None)
        return made

    ssl.create_default_context = context


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    # The libraries log every argument.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    _trust(*sys.argv[1:])
    calls: dict[str, Any] = {call.__name__: call for call in (upload, submit_workflow, submit_work)}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"reply": calls[name](**arguments)}
        except ImportError as error:
            answer = {"missing": str(error)}
        except (Exception, SystemExit) as error:
            answer = {"crash": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer, default=str), file=answers, flush=True)


if __name__ == "__main__":
    main()
