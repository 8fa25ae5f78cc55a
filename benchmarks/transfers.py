"""Moving files, beside OpenSSH's own tools and rsync. Every timing includes a login."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks.tables import judged, table
from tests.rigs.link import Link
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

_GB, _FILES, _JOBS, _ARRAY, _RUNS = 10**9, 10_000, 10_000, 1000, 3
_DOWN = {"resources": {"queue": "down"}}


def transfers():
    with SlurmRig(wrapped=False) as cluster:
        bench = _Bench(cluster)
        one, many = bench.folder / "one", bench.folder / "many"
        _noise(one / "data", _GB)
        for number in range(_FILES):
            _noise(many / str(number // 100) / str(number), _GB // _FILES)
        rows = [
            bench.up(one / "data"),
            bench.down(one / "data"),
            *bench.again("one file", one, one / "data"),
            *bench.again(f"{_FILES:,} files", many, many / "50/5000"),
            bench.own_inputs(),
        ]
    return table(["", "Ours", "Peer", "Target"], *rows)


class _Bench:
    def __init__(self, cluster):
        self._cluster, self.folder, sshd = cluster, cluster.folder / "transfers", cluster.sshd
        self._options = ["-F", "/dev/null", "-i", str(sshd.key_file), f"-oUserKnownHostsFile={sshd.known_hosts}"]
        self._options.append(f"-oPort={sshd.port}")
        self._host, self._there = f"{sshd.login}@{sshd.host}", cluster.folder / "peer"
        self._submit([{"command": "true"}])

    def up(self, file):
        def pair():
            # To the worker too it is a new file, which it must read for its digest.
            _change(file)
            shutil.rmtree(self._cluster.work_dir)
            ours = self._submit([{"command": "true", "inputs": file}])
            return ours, self._peer("scp", *self._options, file, f"{self._host}:{self._emptied()}")

        return _row("Seconds to submit a job with 1 GB that is new, beside `scp`", pair, 1.25)

    def down(self, file):
        def pair():
            self._cluster.reset()
            hook, output = self._hook(), {"path": "data", "download_to": self._emptied()}
            stage = hook.submit_stage("down", [{"command": f"ln {file} data", "outputs": output}])
            wait_for(lambda: not self._cluster.live_jobs())
            hook._close()
            ours = _timed(hook.get_stage_results, stage)
            hook._close()
            if (self._there / "job_0/data").stat().st_size != _GB:
                raise RuntimeError("The download is incomplete")
            return ours, self._peer("scp", *self._options, f"{self._host}:{file}", self._emptied())

        return _row("Seconds to fetch a result of 1 GB, beside `scp`", pair, 1.25)

    def again(self, title, folder, changed):
        jobs = [{"command": "true", "inputs": folder}]
        rsync = ["rsync", "-a", "-e", shlex.join(["ssh", *self._options]), folder, f"{self._host}:{self._emptied()}"]
        self._submit(jobs)
        self._peer(*rsync)

        def pair():
            _change(changed)
            return self._submit(jobs), self._peer(*rsync)

        yield _row(f"Seconds to submit again after one byte of 1 GB has changed, {title}, beside `rsync`", pair, 1.5)
        _change(changed)
        with Link(self._cluster.sshd.port) as link:
            self._submit(jobs, link.port)
            ours = sum(link.sent.values())
            self._peer(*rsync[:3], shlex.join(["ssh", f"-oPort={link.port}", *self._options]), *rsync[4:])
            theirs = sum(link.sent.values()) - ours
        yield [
            "Percent that is sent then",
            *(f"{100 * n / _GB:.2f}" for n in (ours, theirs)),
            f"1: {judged(100 * ours / _GB, most=1)}",
        ]

    def own_inputs(self):
        folder = self.folder / "own"
        for number in range(_JOBS):
            _noise(folder / f"{number}.in", 1000)
        jobs = [{"command": f"cat {number}.in", "inputs": str(folder / f"{number}.in")} for number in range(_JOBS)]
        arrays = [f"sbatch -p down -a 1-{_ARRAY} --wrap true"] * (_JOBS // _ARRAY)

        def pair():
            ours = self._submit(jobs)
            self._cluster.reset()
            there = " && ".join([f"cd {self._emptied()}", "tar -x", *arrays])
            ssh = shlex.join(["ssh", *self._options, self._host, there])
            return ours, self._peer("bash", "-o", "pipefail", "-c", f"tar -c -C {folder} . | {ssh}")

        return _row("Seconds to submit 10,000 jobs with an input each, beside `tar` over SSH and `sbatch`", pair, 3)

    def _hook(self, port=None):
        connection = self._cluster.connection()
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(connection | {"port": port or connection["port"]})
        return SlurmHook("benchmark", self._cluster.folder / "ledgers")

    def _submit(self, jobs, port=None):
        self._cluster.reset()
        hook = self._hook(port)
        seconds = _timed(hook.submit_stage, "transfers", [job | _DOWN for job in jobs])
        hook._close()
        return seconds

    def _peer(self, *argv):
        return _timed(lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL))

    def _emptied(self):
        shutil.rmtree(self._there, ignore_errors=True)
        self._there.mkdir()
        return self._there


def _noise(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for at in range(0, size, 2**24):
            file.write(os.urandom(min(2**24, size - at)))


def _change(path: Path):
    with path.open("r+b") as file:
        file.seek(middle := path.stat().st_size // 2)
        os.pwrite(file.fileno(), bytes([(file.read(1)[0] + 1) % 256]), middle)
    # rsync goes by whole seconds.
    time.sleep(1)


def _row(title, pair, most):
    ours, theirs = map(statistics.median, zip(*(pair() for _ in range(_RUNS)), strict=True))
    return [title, f"{ours:.2f}", f"{theirs:.2f}", f"{most} times: {judged(ours / theirs, most=most)}"]


def _timed(call, *arguments):
    os.sync()
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began
