"""The function that every iDDS work calls on its node, under any Python from 3.6 on.

It runs one job of the sandbox's stage folder. The node's disk is gone afterwards, so all that is to be kept
goes into the return value, which iDDS publishes as a message.
"""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import time
import zlib
from typing import Dict, Iterator, List, Optional, Tuple

FORMAT = 1
# Files may be this many times larger than the message that holds them compressed.
INFLATION = 8
TAIL = 8192
POST_SCRIPT_SECONDS = 600
HEARTBEAT_SECONDS = 300.0
PILOT_PREFIXES = ("PANDA_AUTH", "IDDS_", "OIDC_")


def pilot_secrets() -> List[str]:
    return [
        value
        for name, value in os.environ.items()
        if name.startswith(PILOT_PREFIXES) and name.endswith(("TOKEN", "PASSWORD")) and len(value) >= 8
    ]


def environment(secrets: List[str]) -> Dict[str, str]:
    """The node's, without the pilot's token and the libraries that iDDS has put first on the search paths."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(PILOT_PREFIXES) and not any(secret in value for secret in secrets)
    }
    here = os.path.join(os.path.realpath("."), "")
    for name in ("PATH", "PYTHONPATH"):
        entries = env.pop(name, "").split(":")
        kept = [entry for entry in entries if not os.path.join(os.path.realpath(entry), "").startswith(here)]
        if kept:
            env[name] = ":".join(kept)
    return env


def set_aside(root: str) -> Iterator[Tuple[str, str]]:
    """The path in the stage folder, and on disk, of the record, the objectives, then the outputs by size."""
    results = os.path.join(root, "results")
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(results) for name in names]
    named = [(os.path.relpath(path, results), path) for path in paths]
    yield from sorted(
        named, key=lambda each: (each[0].startswith("jobs/"), each[0].count("/") > 2, os.path.getsize(each[1]))
    )


def read(path: str, limit: int, secrets: List[str], tail: bool = False) -> bytes:
    # Enough is read to hide a secret that lies across the cut.
    margin = max(map(len, secrets), default=0)
    try:
        with open(path, "rb") as file:
            if tail:
                file.seek(max(os.path.getsize(path) - limit - margin, 0))
            data = file.read(limit + margin)
    except OSError:
        return b""
    for secret in map(os.fsencode, secrets):
        # The record has counted each file's bytes.
        data = data.replace(secret, b"*" * len(secret))
    return data[-limit:] if tail else data[:limit]


def pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def gather(root: str, slot: int, attempt: int, limit: int, secrets: List[str]) -> Dict[str, str]:
    """As many files as fit in ``limit`` characters."""
    files = {}
    for stream in ("out", "err"):
        name = "jobs/{}/{}.{}".format(slot, attempt, stream)
        files[name] = pack(read(os.path.join(root, name), TAIL, secrets, tail=True))
    room, raw_room = limit - sum(map(len, files.values())), limit * INFLATION - 2 * TAIL
    for name, path in set_aside(root):
        size = os.path.getsize(path)
        if size > raw_room:
            continue
        packed = pack(read(path, size, secrets))
        if len(name) + len(packed) <= room:
            files[name] = packed
            room, raw_room = room - len(name) - len(packed), raw_room - size
    return files


def move_into_sources(folder: str, bundle: Optional[str]) -> str:
    """Put the stage folder in a copy of ``source_dir``, since a container is shown the folder that it starts in.

    Returns where the revision's folder is then.
    """
    root = os.path.dirname(os.path.dirname(folder))
    outer = root + "-launch"
    os.mkdir(outer)
    if bundle:
        fields = ["tar", "blobs/%s-0.tar" % bundle, "."]
        if os.path.exists(os.path.join(folder, "bundles", bundle)):
            with open(os.path.join(folder, "bundles", bundle), "rb") as file:
                fields = os.fsdecode(file.read()).split("\0")
        for at in range(0, len(fields) - 1, 3):
            how, source, target = (
                fields[at].split(),
                os.path.join(folder, fields[at + 1]),
                os.path.join(outer, fields[at + 2]),
            )
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if how == ["tar"]:
                subprocess.check_call(["tar", "-xpo", "-f", source, "-C", outer])
            else:
                shutil.copyfile(source, target)
                os.chmod(target, int(how[1], 8))
    # No source_dir has a dot file.
    os.rename(root, os.path.join(outer, ".airflow-hpc"))
    return os.path.join(outer, ".airflow-hpc", os.path.relpath(folder, root))


def wait_with_heartbeat(process: "subprocess.Popen[bytes]", path: str, time_limit: float) -> int:
    """The pilot kills a job that touches no file for two hours. Beyond the job's own limit, it may."""
    began = time.monotonic()
    while True:
        try:
            return process.wait(HEARTBEAT_SECONDS)
        except subprocess.TimeoutExpired:
            if not time_limit or time.monotonic() < began + time_limit:
                # A full disk is the job's to report.
                with contextlib.suppress(OSError), open(path, "w") as file:
                    file.write(time.ctime())


def run(folder: str, token: str, slot: int, attempt: int, plan: str, limit: int, post_script: Optional[str]) -> str:
    """``folder`` is a revision's. The answer is one string, since iDDS drops or instantiates some JSON values."""
    folder = os.path.abspath(folder)
    launch: List[str] = []
    launcher = os.path.join(folder, "launchers", str(slot))
    if os.path.exists(launcher):
        with open(launcher) as file:
            wrapping = json.load(file)
        folder = move_into_sources(folder, wrapping["source"])
        launch = ["bash", os.path.join(folder, "init_env.sh")]
        with open(launch[1], "w", encoding="utf-8") as file:
            file.write(wrapping["text"] + "\n")
    root = os.path.dirname(os.path.dirname(folder))
    errors = os.path.join(root, "launch.err")
    secrets = pilot_secrets()
    env = environment(secrets)
    try:
        os.makedirs(os.path.join(root, "tokens", token))
        with open(os.path.join(root, "tokens", token, "plan"), "w") as file:
            file.write(plan)
        with open(errors, "w") as file:
            sealed = subprocess.Popen(
                [*launch, "bash", os.path.join(folder, "sealed.sh"), token, str(slot), str(attempt)],
                cwd=os.path.dirname(root),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=file,
            )
        code = wait_with_heartbeat(sealed, os.path.join(root, "heartbeat"), float(plan.split()[1]))
        verdict = read(os.path.join(root, "verdict.txt"), 1024, []).decode(errors="replace")
        if not verdict:
            said = read(errors, 300, secrets, tail=True).decode(errors="replace").strip() or "is the disk full?"
            what = "init_env" if launch else "the job's wrapper"
            raise RuntimeError("{} exited with code {} and no record: {}".format(what, code, said))
        files = gather(root, slot, attempt, limit, secrets)
        if post_script:
            subprocess.call(
                ["timeout", str(POST_SCRIPT_SECONDS), "bash", os.path.join(folder, post_script)],
                cwd=os.path.join(root, "jobs", str(slot), "work"),
                env=env,
                stdin=subprocess.DEVNULL,
            )
        return json.dumps({"format": FORMAT, "verdict": verdict, "files": files})
    finally:
        # The pilot packs what is left into the log dataset, and the jobs' definitions may hold secrets.
        shutil.rmtree(os.path.join(root, "revisions"), ignore_errors=True)
