"""Runs ``remote/clusterx_bridge.py`` where the site's package is."""

import json
from collections.abc import AsyncIterator
from typing import Any

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.schedulers.clusterx.settings import ClusterxSettings
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.choice import transport_for
from airflow_hpc_provider._core.transports.exchanges import exchange
from airflow_hpc_provider._core.transports.shell import quote, quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

_CANNOT_START = (126, 127)


class CallFailed(ClusterUnreachable):
    """The bridge ran, and says that it got nowhere. For ``run``, that is before any job was sent."""


class Bridge:
    def __init__(self, endpoint: Endpoint, grace: float) -> None:
        self.settings = settings = endpoint.settings(ClusterxSettings)
        self.transport = transport_for(endpoint)
        self.title = f"clusterx on {self.transport.where}"
        # A stage keeps the folder that it has, whatever the connection says by now.
        self.folder = SharedFolder(self.transport, settings.work_dir or "", grace, endpoint.settings(Site))
        setup = quote("\n".join(settings.login_setup))
        self._script = f"eval {setup} </dev/null >&2\n{quote_path(settings.python)} -c "

    async def call(self, op: str, **arguments: Any) -> Any:
        """Raises ``InvalidStage`` if the package cannot be used, in which case nothing was sent."""
        settings = self.settings
        request = {
            "op": op,
            "arguments": arguments,
            "timeout": settings.call_timeout,
            "list_size": settings.list_size,
            "keep_proxy": settings.keep_proxy,
        }

        # On standard input, since a job's command can hold secrets.
        async def data() -> AsyncIterator[bytes]:
            yield json.dumps(request).encode()

        # The transport's own record has the reply, but not its input.
        with exchange("clusterx", request):
            reply = await self.transport.run(self._script + quote(remote_file("clusterx_bridge.py")), data())
        if reply.code in _CANNOT_START and not reply.out:
            raise InvalidStage(
                f"{settings.python} cannot be run on {self.transport.where}: {reply.complaint}. Set the "
                "connection's python to an interpreter that has clusterx."
            )
        try:
            ((word, value),) = json.loads(reply.text.strip().rpartition("\n")[2]).items()
        except (ValueError, AttributeError):
            kind = ClusterUnreachable if reply.code else UnreadableReply
            raise kind(f"{self.title} gave no answer: {reply.complaint}") from None
        if word == "fatal":
            raise InvalidStage(f"On {self.transport.where}: {value}")
        if word != "value":
            raise CallFailed(f"{self.title} failed: {value}")
        return value

    async def ask(self, op: str, **arguments: Any) -> Any:
        """For jobs that may exist. A package that has stopped loading is then an outage, to be waited out."""
        try:
            return await self.call(op, **arguments)
        except InvalidStage as error:
            raise ClusterUnreachable(str(error)) from None
