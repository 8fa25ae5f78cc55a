"""HTTP for schedulers that are services: bounded replies, and failures as the errors that steer the engine."""

import asyncio
import contextvars
import json
import logging
import re
import socket
import ssl
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt

from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider._core.transports.base import Sink
from airflow_hpc_provider._core.transports.exchanges import exchange
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, OutcomeUnknown

_MAX_REPLY = 32 * 1024**2
_LONGEST_PAUSE = 10
_REFUSED_CERTIFICATE = re.compile(r"ALERT_\w*(?:CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED)")
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)

# httpx logs every URL, and a signed link is a credential. Other users of httpx keep their lines.
_ours = contextvars.ContextVar("hpc_http_request", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _ours.get())


class _RateLimited(ClusterUnreachable):
    pause = 1.0


@dataclass(frozen=True)
class HttpReply:
    status: int
    body: bytes

    def json(self) -> Any:
        """None if it is not JSON."""
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None


class Http:
    """A pool of connections that all carry the same ``headers``. Making one does no I/O.

    :param secrets: texts that are taken out of every message. More can be added later.
    :param tls: builds the TLS context. It is called in a thread, at the first request after each ``close``.
    :param denials: the statuses that mean that the credentials were rejected, and ``remedy`` what to do then.
    :param longest: the most bytes in a reply that is not streamed.
    """

    def __init__(
        self,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        secrets: Iterable[str | None] = (),
        tls: Callable[[], ssl.SSLContext] = httpx.create_ssl_context,
        denials: Collection[int] = (401,),
        remedy: str = "Check the connection's credentials.",
        longest: int = _MAX_REPLY,
    ) -> None:
        self._longest = longest
        self._options: dict[str, Any] = {"timeout": timeout, "headers": headers}
        self.secrets = {secret for secret in secrets if secret}
        self._tls, self._denials, self._remedy = tls, denials, remedy
        self._client: httpx.AsyncClient | None = None
        self._opening = asyncio.Lock()

    def quoted(self, said: object) -> str:
        """What a service said, fit for a message: one short line with no secret."""
        text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return "".join(filter(str.isprintable, " ".join(text[:2000].split())))[:300]

    async def request(
        self,
        method: str,
        url: str,
        *,
        once: bool = False,
        body: Callable[[], AsyncIterable[bytes]] | None = None,
        sink: Sink | None = None,
        explains: Callable[[HttpReply], bool] = lambda _: False,
        **options: Any,
    ) -> HttpReply:
        """Send a request, with httpx's ``options``, and stream a successful reply to ``sink`` if there is one.

        A rate limit is waited for briefly. A denial is ``AccessDenied``; no reply, a cut one, a 408 or a 5xx is
        ``ClusterUnreachable``; any other status is returned. With ``once``, for a request that must not be
        repeated, ``ClusterUnreachable`` means that it had no effect, and all doubt is ``OutcomeUnknown``.
        A 5xx is returned too if the reply ``explains`` it.
        """
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_RateLimited), wait=_as_asked, stop=stop_after_attempt(3), reraise=True
        )
        sent = {"method": method, "url": url, "params": options.get("params"), "json": options.get("json")}
        with exchange("http", sent) as noted:
            reply: HttpReply = await retrying(self._exchange, method, url, once, body, sink, explains, options)
            noted.received = reply
        return reply

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def _opened(self) -> httpx.AsyncClient:
        async with self._opening:
            if self._client is None:
                # Loading the certificates would hold up the event loop.
                self._client = await asyncio.to_thread(lambda: httpx.AsyncClient(verify=self._tls(), **self._options))
            return self._client

    async def _exchange(
        self,
        method: str,
        url: str,
        once: bool,
        body: Callable[[], AsyncIterable[bytes]] | None,
        sink: Sink | None,
        explains: Callable[[HttpReply], bool],
        options: Mapping[str, Any],
    ) -> HttpReply:
        try:
            host = httpx.URL(url).netloc.decode()
        except httpx.InvalidURL:
            raise UnknownHost("The service's address is not a URL. Check the connection.") from None
        unclear: type[HpcError] = OutcomeUnknown if once else ClusterUnreachable
        client, received = await self._opened(), bytearray()
        streamed: dict[str, Any] = {"content": body()} if body else {}
        mark = _ours.set(True)
        try:
            async with client.stream(method, url, **streamed, **options) as response:
                async for chunk in response.aiter_bytes():
                    if sink and response.is_success:
                        await sink(chunk)
                        continue
                    received += chunk
                    if len(received) > self._longest:
                        raise unclear(f"{host} sent a reply of more than {self._longest} bytes.")
        except _NEVER_SENT as error:
            raise self._not_connected(host, error) from None
        except (httpx.HTTPError, ssl.SSLError) as error:
            # Under TLS 1.3 a server refuses our certificate only after the handshake.
            if _REFUSED_CERTIFICATE.search(str(error)):
                raise self._not_connected(host, error) from None
            raise unclear(f"{host} gave no whole reply: {self._named(error)}.") from None
        finally:
            _ours.reset(mark)

        status = response.status_code
        if status in self._denials:
            raise AccessDenied(f"{host} denied access (HTTP {status}: {self.quoted(bytes(received))}). {self._remedy}")
        if status == httpx.codes.TOO_MANY_REQUESTS:
            limited = _RateLimited(f"{host} asks for fewer requests (HTTP 429).")
            if (pause := response.headers.get("Retry-After", "")).isdecimal():
                limited.pause = min(int(pause), _LONGEST_PAUSE)
            raise limited
        reply = HttpReply(status, bytes(received))
        if (response.is_server_error and not explains(reply)) or status == httpx.codes.REQUEST_TIMEOUT:
            raise unclear(f"{host} failed with HTTP {status}: {self.quoted(bytes(received))}")
        return reply

    def _not_connected(self, host: str, error: Exception) -> ClusterUnreachable:
        if _REFUSED_CERTIFICATE.search(str(error)):
            return AccessDenied(f"{host} refused our certificate: {self._named(error)}. {self._remedy}")
        for cause in _causes(error):
            if isinstance(cause, ssl.SSLCertVerificationError):
                return AccessDenied(
                    f"The certificate of {host} is not trusted: {cause.verify_message}. Check the host's name, and "
                    "that its authority is known on every worker and triggerer."
                )
            if isinstance(cause, socket.gaierror):
                return UnknownHost(f"The name {host} does not resolve. Check the connection's host.")
        return ClusterUnreachable(f"Could not connect to {host}: {self._named(error)}.")

    def _named(self, error: Exception) -> str:
        return self.quoted(error).rstrip(".") or type(error).__name__


def _as_asked(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return error.pause if isinstance(error, _RateLimited) else 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
