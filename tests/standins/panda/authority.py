"""A throwaway certificate authority, which signs the server's certificate and users' grid proxies."""

import hashlib
import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

# RFC 3820's proxyCertInfo, with the policy "inherit all".
PROXY_INFO = x509.UnrecognizedExtension(
    x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14"), bytes.fromhex("300c300a06082b06010505071501")
)
DAY = 24 * 3600
# Servers that share one name. The resolver reads each member's as 127.0.0.1 without asking DNS; the alias needs a mock.
ALIAS, MEMBERS = "cache.invalid", ("0x7f.0.0.1", "0x7f.0.0.0x1")


class Authority:
    def __init__(self):
        self._root = _issue(["throwaway grid ca"], None, DAY)

    def write_trust(self, folder):
        """Fill a folder fit for X509_CERT_DIR, and return the one certificate file in it."""
        certificate, _ = self._root
        # OpenSSL finds a CA by this hash of its lower-case name, less the outer DER header.
        digest = hashlib.sha1(certificate.subject.public_bytes()[2:]).digest()
        folder.mkdir()
        path = folder / f"{int.from_bytes(digest[:4], 'little'):08x}.0"
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return path

    def write_host(self, path):
        """`localhost` is left out, so that it serves as a wrong host name."""
        address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        names = x509.SubjectAlternativeName([address, *map(x509.DNSName, [ALIAS, *MEMBERS])])
        return _write(path, *_issue(["panda"], self._root, DAY, names))

    def write_proxy(self, path, user, lifetime):
        owner = _issue([user], self._root, DAY)
        return _write(path, *_issue([user, "1234567890"], owner, lifetime, PROXY_INFO), owner[0])


def _issue(common_names, issuer, lifetime, extension=None):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name) for name in common_names])
    is_root = issuer is None
    issuer_name, issuer_key = (subject, key) if is_root else (issuer[0].subject, issuer[1])
    now = datetime.now(UTC)
    usage = x509.KeyUsage(True, False, False, False, False, is_root, is_root, False, False)
    builder = (
        x509.CertificateBuilder(issuer_name, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(seconds=lifetime))
        .add_extension(x509.BasicConstraints(ca=is_root, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )
    if extension is not None:
        builder = builder.add_extension(extension, critical=extension is PROXY_INFO)
    return builder.sign(issuer_key, hashes.SHA256()), key


def _write(path, certificate, key, *chain):
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.touch(mode=0o600)
    path.write_bytes(certificate.public_bytes(pem) + secret + b"".join(c.public_bytes(pem) for c in chain))
    return path
