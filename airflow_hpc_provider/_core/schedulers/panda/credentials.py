"""Reads a connection's token or proxy. It is read for each use, since both are renewed while a stage runs."""

import os
import re
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.schedulers.panda.settings import Connection

_GRID_AUTHORITIES = "/etc/grid-security/certificates"


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(repr=False)
    proxy: str | None
    #: Tells a renewed proxy from the one that open connections were made with.
    proxy_expiry: datetime | None
    #: Trusted beside the system's authorities.
    ca_file: str | None
    ca_dir: str | None

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        # Python 3.13 demands extensions that many grid authorities' certificates lack.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            if self.ca_file or self.ca_dir:
                context.load_verify_locations(self.ca_file, self.ca_dir)
        except OSError as error:
            raise AccessDenied(f"The connection's ca_path, {self.ca_file}, cannot be used: {error}.") from None
        try:
            if self.proxy:
                context.load_cert_chain(self.proxy, password="")
        except OSError as error:
            raise AccessDenied(f"{self.proxy} is not a proxy with its unencrypted key: {error}.") from None
        return context


def read_credentials(connection: Connection) -> Credentials:
    """Blocks."""
    extras, token = connection.extras, connection.token
    if extras.oidc_file:
        token = _read(extras.oidc_file, "oidc_file").decode(errors="replace").strip()
    if token is not None and not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
        raise AccessDenied("The connection's token is not a bare OIDC token. Give the ID token alone, with no JSON.")
    trusted = Path(extras.ca_path or os.environ.get("X509_CERT_DIR") or _GRID_AUTHORITIES).expanduser().absolute()
    return Credentials(
        token=token,
        proxy=extras.x509_file and str(Path(extras.x509_file).expanduser().absolute()),
        proxy_expiry=_expiry(extras.x509_file) if extras.x509_file else None,
        ca_file=str(trusted) if extras.ca_path and not trusted.is_dir() else None,
        ca_dir=str(trusted) if trusted.is_dir() else None,
    )


def _read(path: str, what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise AccessDenied(
            f"The connection's {what} cannot be read: {error}. It must be on every worker and triggerer."
        ) from None


def _expiry(path: str) -> datetime:
    """A server answers an expired proxy by hanging up, which would look like an outage."""
    try:
        expiry = min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(_read(path, "x509_file")))
    except ValueError:
        raise AccessDenied(f"{path} holds no X.509 proxy. Make one with voms-proxy-init.") from None
    if expiry <= datetime.now(UTC):
        raise AccessDenied(f"The proxy {path} expired at {expiry:%Y-%m-%d %H:%M} UTC. Renew it with voms-proxy-init.")
    return expiry
