"""HTTP for both hosts: requests as records, replies as values."""

import json
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Failure(Exception):
    """An error in the service's JSON envelope."""

    def __init__(self, text, *, code=1000, status=None):
        super().__init__(text)
        self.code, self.status = code, status


@dataclass(frozen=True)
class Raw:
    """A reply outside the envelope. With no status, the connection is dropped instead."""

    status: int | None
    body: bytes = b""
    headers: dict = field(default_factory=lambda: {"Content-Type": "text/html"})


@dataclass(frozen=True)
class Request:
    host: str
    """``api`` or ``storage``."""
    method: str
    url: str
    headers: dict
    """With lower-case names."""
    body: bytes = field(repr=False)

    @property
    def path(self):
        return urlsplit(self.url).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.url).query))

    @property
    def bearer(self):
        scheme, _, credential = self.headers.get("authorization", "").partition(" ")
        return credential if scheme == "Bearer" else None

    def json(self):
        try:
            value = json.loads(self.body)
        except ValueError:
            value = None
        if not isinstance(value, dict) or "json" not in self.headers.get("content-type", ""):
            raise Failure("the body must be a JSON object")
        return value


def required(body, key, kind):
    value = body.get(key)
    if type(value) is not kind or not value:
        raise Failure(f"{key} is required, as {kind.__name__}")
    return value


def loopback_server(host, answer):
    class Handler(BaseHTTPRequestHandler):
        def read_body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                size = int(self.headers.get("Content-Length", 0))
                if len(body := self.rfile.read(size)) < size:
                    raise ConnectionError
                return body
            chunks = []
            while line := self.rfile.readline():
                chunks.append(self.rfile.read(int(line, 16) + 2)[:-2])
                if not chunks[-1]:
                    return b"".join(chunks)
            raise ConnectionError

        def respond(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            reply = answer(Request(host, self.command, self.path, headers, self.read_body()))
            if reply.status is not None:
                self.send_response(reply.status)
                for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.body)

        do_GET = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)
