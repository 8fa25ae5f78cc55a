"""Picks one of the servers that share the cache's name. A cached file is only on the one that it was sent to."""

import contextlib
import random
import socket
import ssl
from urllib.parse import urlsplit

_PATIENCE = 10


def one_server(url: str, tls: ssl.SSLContext, earlier: str = "") -> str:
    """``url`` with a server's own name, and ``earlier`` if that is still one of them. Blocks.

    The name stays if none has a name of its own in its certificate, as behind a balancer.
    """
    parts = urlsplit(url)
    alias, port = str(parts.hostname), parts.port or 443
    try:
        addresses = {str(found[-1][0]) for found in socket.getaddrinfo(alias, port, type=socket.SOCK_STREAM)} - {alias}
    except OSError:
        return url
    servers = [(socket.getfqdn(address), address) for address in random.sample(sorted(addresses), len(addresses))]
    for name, address in sorted(servers, key=lambda server: server[0] != urlsplit(earlier).hostname):
        with contextlib.suppress(OSError):
            # Credentials go to this name, so the word of reverse DNS is not enough.
            if name != address and _certificate(address, port, alias, tls) == _certificate(address, port, name, tls):
                return parts._replace(netloc=f"{name}:{parts.port}" if parts.port else name).geturl()
    return url


def _certificate(address: str, port: int, name: str, tls: ssl.SSLContext) -> bytes | None:
    """Verified for ``name``."""
    with (
        socket.create_connection((address, port), _PATIENCE) as plain,
        tls.wrap_socket(plain, server_hostname=name) as secure,
    ):
        return secure.getpeercert(binary_form=True)
