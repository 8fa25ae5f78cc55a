"""The least that can be done over SSH: log in, send one archive, submit arrays. It survives no fault."""

import asyncio
import io
import secrets
import tarfile

import asyncssh

_ARRAY = 1000
_RUNNER = b'#!/bin/bash\neval "$(sed -n "$(($1 + SLURM_ARRAY_TASK_ID))p" commands)"\n'


def submit(site, count):
    async def run():
        async with _login(site) as connection:
            await _send(connection, site, count, "down")

    asyncio.run(run())


def complete(site, count):
    async def run():
        async with _login(site) as connection:
            folder, ids = await _send(connection, site, count, "batch")
            while (await connection.run(f"squeue -h -j {','.join(ids)}", check=True)).stdout:  # noqa: ASYNC110
                await asyncio.sleep(1)
            return (await connection.run(f"cat {folder}/*.result", check=True)).stdout

    return list(map(int, asyncio.run(run()).split()))


def _login(site):
    extra = site["extra"]
    known = [asyncssh.import_public_key(extra["host_key"])], [], []
    return asyncssh.connect(
        site["host"], site["port"], username=site["login"], client_keys=[extra["key_file"]], known_hosts=known
    )


async def _send(connection, site, count, queue):
    commands = "".join(f"echo {number} >{number}.result\n" for number in range(count)).encode()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        for name, content in [("commands", commands), ("run", _RUNNER)]:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    folder = f"{site['extra']['work_dir']}/{secrets.token_hex(8)}"
    arrays = (f"sbatch --parsable -p {queue} -a 1-{min(_ARRAY, count - at)} run {at}" for at in range(0, count, _ARRAY))
    script = " && ".join([f"mkdir -p {folder}", f"cd {folder}", "tar -xzm", *arrays])
    done = await connection.run(script, input=archive.getvalue(), encoding=None, check=True)
    return folder, done.stdout.decode().split()
