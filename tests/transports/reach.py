"""Runs scripts through the transport that a connection describes."""

import asyncio
import subprocess

from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports.choice import transport_for


def transport_to(connection):
    return transport_for(Endpoint("site", **{key: value for key, value in connection.items() if key != "conn_type"}))


def outputs(connection, *scripts):
    """Run the scripts side by side on one transport, and return what each printed."""

    async def run():
        transport = transport_to(connection)
        try:
            return [reply.text for reply in await asyncio.gather(*map(transport.run, scripts))]
        finally:
            await transport.close()

    return asyncio.run(run())


def works(connection):
    return outputs(connection, "echo $((6 * 7))") == ["42\n"]


def new_key(path, kind="ed25519", passphrase=""):
    """Write a key pair, and return the public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()
