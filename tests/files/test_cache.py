"""The input cache, over SSH through a link that counts bytes."""

import hashlib
import os
import random
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_hpc_provider._core.staging import input_cache
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.contract.suite import FAST
from tests.rigs.link import Link
from tests.rigs.waiting import wait_for

MIB = 1024**2
SIZE = 24 * MIB
# The most that one change may cost: two pieces, and the stage's scripts.
LITTLE = 7 * MIB
SUM = "find -L data -type f -print0 | LC_ALL=C sort -z | xargs -0 cat | md5sum"


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("bin")).chmod(0o755)
    with Sshd(path=[folder]) as server:
        server.bin = folder
        yield server


class Site:
    def __init__(self, sshd, link, make_hook, folder):
        self.link, self.work_dir = link, folder / "w"
        self.cache = self.work_dir / f".inputs-{os.getuid()}"
        extra = {"work_dir": str(self.work_dir), "min_poll_interval": 0.1, "cpus": 4, "login_shell": False}
        self.hook = lambda **more: make_hook(LocalHook, sshd.connection("local", **extra | more) | {"port": link.port})

    def run(self, command=SUM, mode=None, policy=(), **extra):
        """The job's output, and the bytes that were sent for it."""
        before, job = self.link.sent["up"], {"command": command, "inputs": {"source": "data", "mode": mode}}
        result = self.hook(**extra).run_stage("s", [job], {**FAST, "poll_interval": 0.2, **dict(policy)})
        assert result.success, result.job_statuses
        return result.job_statuses[0].stdout, self.link.sent["up"] - before

    def sent(self, **arguments):
        said, count = self.run(**arguments)
        assert said == true_sum()
        return count

    def pieces(self):
        return sorted(self.cache.glob("[0-9]*"))


@pytest.fixture
def site(sshd, make_hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Link(sshd.port) as link:
        yield Site(sshd, link, make_hook, tmp_path)
    for shim in sshd.bin.iterdir():
        shim.unlink()


def fill(count, size=SIZE, seed=0):
    Path("data").mkdir(exist_ok=True)
    dice = random.Random(seed)
    for number in range(count):
        Path(f"data/{number:03}").write_bytes(dice.randbytes(size // count))


def true_sum():
    return f"{hashlib.md5(b''.join(path.read_bytes() for path in sorted(Path('data').iterdir()))).hexdigest()}  -\n"


def shim(sshd, name, text):
    (sshd.bin / name).write_text(f"#!/bin/sh\n{text}\n")
    (sshd.bin / name).chmod(0o755)


@pytest.mark.parametrize(("count", "mode"), [(1, None), (1, "link"), (200, None), (200, "link")])
def test_only_what_has_changed_is_sent_again(site, count, mode):
    fill(count)
    assert SIZE < site.sent(mode=mode, policy={"cleanup": "on_success"}) < SIZE * 1.1
    file = Path("data/000")
    data, before = bytearray(file.read_bytes()), file.stat()
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert site.sent(mode=mode) < LITTLE
    file.write_bytes(b"one more line\n" + data)
    Path("data/000-new").write_text("new")
    assert site.sent(mode=mode, policy={"pack": {"cpus": 1}}) < LITTLE * 1.5


def test_a_new_checkout_sends_nothing_and_its_files_have_their_own_times(site):
    fill(40, MIB)
    Path(f"data/a b\nc [数据] {'long' * 30}").write_text("odd")
    site.sent()
    for number, path in enumerate([*sorted(Path("data").iterdir()), Path("data")]):
        os.utime(path, ns=(0, 10**18 + number // 3))
    show = "LC_ALL=C; stat -c '%n %.9Y' data data/*"
    said, count = site.run(show)
    assert (said, count < MIB / 4) == (subprocess.check_output(["bash", "-c", show], text=True), True)


@pytest.mark.parametrize("mode", [None, "link"])
def test_a_job_cannot_change_what_is_cached(site, mode):
    fill(1, 5 * MIB)
    Path("data/small").write_bytes(os.urandom(MIB))
    vandal = "chmod u+w data/*; for f in data/*; do echo bad | dd of=$f conv=notrunc; done"
    site.hook().run_stage("s", [{"command": vandal, "inputs": {"source": "data", "mode": mode}}], FAST)
    assert site.sent(mode=mode) < MIB / 4


def test_stages_fill_the_cache_at_once(site):
    fill(30)
    hooks, job = [site.hook() for _ in range(4)], {"command": SUM, "inputs": "data"}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda hook: hook.run_stage("s", [job], FAST), hooks))
    assert [each.job_statuses[0].stdout for each in results] == [true_sum()] * 4
    assert site.sent() < MIB / 4


def test_a_sender_that_is_killed_leaves_no_half_piece_and_its_whole_ones_count(site, sshd, tmp_path):
    fill(1)
    # The first transfer ends after 13 MiB, with its whole shell killed.
    real, once = shutil.which("tar"), shlex.quote(str(tmp_path / "killed"))
    dies = f'head -c {13 * MIB} | {real} "$@" 2>/dev/null; kill -KILL 0'
    shim(
        sshd,
        "tar",
        f'case "$*" in *blobs/incoming*) mkdir {once} 2>/dev/null && {{ {dies}; }} ;; esac\nexec {real} "$@"',
    )
    assert SIZE < site.sent() < SIZE + 10 * MIB
    assert (tmp_path / "killed").exists()
    assert [each for each in site.pieces() if not each.name.startswith(f"{each.stat().st_size}-")] == []
    assert list(site.work_dir.rglob("incoming.*")) == []


def test_a_purged_cache_is_mended_and_a_live_stage_keeps_its_inputs(site, trace):
    fill(1)
    site.sent()
    lost, short, *_ = site.pieces()
    lost.unlink()
    short.unlink()
    short.write_bytes(b"short")
    for piece in site.pieces():
        os.utime(piece, (0, time.time() - 6 * 86400))
    hook, wait = site.hook(), f"until [ -e {trace.here}/open ]; do sleep 0.05; done"
    jobs = [{"name": "first", "command": wait}, {"command": SUM, "inputs": "data", "after": "first"}]
    before = site.link.sent["up"]
    stage = hook.submit_stage("live", jobs, FAST)
    assert 2 * MIB < site.link.sent["up"] - before < LITTLE
    # A site that purges by age sees them as new.
    assert min(each.stat().st_mtime for each in site.pieces()) > time.time() - 600

    site.hook(cache_days=0).run_stage("evicts", [{"command": "true"}], FAST)
    assert not site.cache.exists()
    Path(trace.here, "open").touch()
    assert [job.stdout for job in hook.as_completed(stage)] == ["", true_sum()]


def test_what_has_long_been_unused_is_evicted(site):
    fill(1, MIB)
    site.sent()
    (old,) = site.pieces()
    fill(1, MIB, seed=1)
    site.sent()
    (recent,) = set(site.pieces()) - {old}
    for path, days in ((old, 7.1), (recent, 6.9), (site.cache / ".tidied", 1)):
        os.utime(path, (0, time.time() - days * 86400))
    site.hook().run_stage("s", [{"command": "true"}], FAST)
    assert site.pieces() == [recent]


@pytest.mark.parametrize("mode", [None, "link"])
def test_with_no_days_nothing_is_kept(site, mode):
    fill(1, 5 * MIB)
    site.sent(mode=mode, cache_days=0, policy={"cleanup": "on_success"})
    assert [each for each in site.work_dir.iterdir() if not each.name.startswith(".cpus")] == []


def test_an_object_is_sent_again_only_when_it_has_changed(site, tmp_path):
    def sent():
        before, job = site.link.sent["up"], {"command": SUM, "inputs": f"file://{tmp_path}/data"}
        assert site.hook().run_stage("s", [job], FAST).job_statuses[0].stdout == true_sum()
        return (site.link.sent["up"] - before) // MIB

    fill(1, 17 * MIB)
    first, second = sent(), sent()
    fill(1, 17 * MIB, seed=1)
    assert (first, second, sent()) == (17, 0, 17)


def test_inline_text_is_not_cached(site):
    job = {"command": "wc -c < key", "inputs": {"text": "secret" * 50_000, "path": "key"}}
    assert site.hook().run_stage("s", [job], FAST).job_statuses[0].stdout == "300000\n"
    assert site.pieces() == []


def test_a_file_system_without_hard_links_has_a_cache_too(site, sshd):
    shim(sshd, "ln", f'case $1 in -s*) exec {shutil.which("ln")} "$@" ;; esac; echo not permitted >&2; exit 1')
    fill(1, 6 * MIB)
    site.sent(policy={"cleanup": "on_success"})
    assert site.sent() < MIB / 4
    assert {each.stat().st_nlink for each in site.pieces()} == {1}


@pytest.mark.parametrize("size", [MIB, 6 * MIB])
def test_a_file_that_changes_on_its_way_is_not_cached_as_what_it_was(site, monkeypatch, size):
    fill(1, size)
    finish = input_cache.Upload.finish

    async def after_a_change(*arguments):
        before = Path("data/000").stat()
        fill(1, size, seed=1)
        os.utime("data/000", ns=(0, before.st_mtime_ns))
        await finish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(input_cache.Upload, "finish", after_a_change)
        with pytest.raises(HpcError, match="changed while it was being sent"):
            site.run()
    fill(1, size)
    site.sent()


def test_the_cache_gives_way_on_a_full_disk(site, sshd):
    site.work_dir.mkdir()
    mount = f"mount -t tmpfs -o size=32m none {site.work_dir} && echo mounted && exec cat"
    own = [] if os.getuid() == 0 else ["--map-root-user"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", *own, "--mount", "sh", "-c", mount], **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        enter = f"nsenter --target={holder.pid} --mount {'--user --preserve-credentials' * bool(own)}"
        shim(sshd, "bash", f'PATH=/usr/bin:/bin exec {enter} bash "$@"')
        inside, tidy = Path(f"/proc/{holder.pid}/root{site.work_dir}"), {"cleanup": "on_success"}
        # There is no room for a linked file beside its pieces, nor for the second file beside the first.
        for seed, size, mode in ((0, 20, "link"), (1, 12, "link"), (2, 22, "link")):
            fill(1, size * MIB, seed)
            site.sent(mode=mode, policy=tidy)
        fill(1, 14 * MIB, 3)
        site.sent(policy=tidy)
        with pytest.raises(OSError, match="No space"):
            (inside / "the user's").write_bytes(bytes(32 * MIB))
        site.hook().run_stage("small", [{"command": "true"}], FAST | tidy)
        fill(1, 20 * MIB, 4)
        with pytest.raises(HpcError, match=r"Could not write to .*(No space left|could not write|Wrote only).*quota"):
            site.run()
        # Unlike rglob, os.walk goes on when a folder is removed under it.
        wait_for(lambda: not any("/incoming." in each for each, _, _ in os.walk(inside)))
