"""Picks the transport that a connection asks for."""

from collections.abc import Callable

from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider._core.transports.openssh import OpenSshTransport
from airflow_hpc_provider._core.transports.settings import TransportSettings
from airflow_hpc_provider._core.transports.ssh import SshTransport
from airflow_hpc_provider.exceptions import InvalidStage

_TRANSPORTS: dict[str, Callable[[Endpoint], Transport]] = {
    "ssh": SshTransport,
    "openssh": OpenSshTransport,
    "local": LocalTransport,
}


def transport_for(endpoint: Endpoint) -> Transport:
    name = endpoint.settings(TransportSettings).transport or ("ssh" if endpoint.host else "local")
    if name != "local" and not endpoint.host:
        raise InvalidStage(f"Connection {endpoint.conn_id!r} uses {name} but has no host. Set the login node.")
    return _TRANSPORTS[name](endpoint)
