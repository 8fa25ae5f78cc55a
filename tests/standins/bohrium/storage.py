"""The storage host: uploads under a job's own token, and signed download links."""

import base64
import json
import secrets

from tests.standins.bohrium.wire import Failure, Raw, required


class Storage:
    def __init__(self, service):
        self.service = service
        self.objects = {}
        self._grants = {}
        self._uploads = {}
        self._links = {}

    def grant(self, store_path):
        token = secrets.token_hex(16)
        self._grants[token] = store_path
        return token

    def link(self, content):
        signature = secrets.token_hex(16)
        self._links[signature] = content
        return f"{self.service.storage_url}/api/download/file?signature={signature}"

    def answer(self, request):
        route = {
            ("POST", "/api/upload/binary"): self.upload,
            ("POST", "/api/upload/multipart/init"): self.multipart_init,
            ("POST", "/api/upload/multipart/upload"): self.multipart_part,
            ("POST", "/api/upload/multipart/complete"): self.multipart_complete,
            ("GET", "/api/download/file"): self.download,
        }.get((request.method, request.path))
        if route is None:
            return Raw(404, b"404 page not found")
        self.service.calls[route.__name__] += 1
        if request.method == "POST":
            if request.bearer not in self._grants:
                raise Failure("token invalid", code=2000, status=401)
            if request.headers.get("content-type", "").startswith("multipart/"):
                raise Failure("the body must not be form data")
            if self.service._meets("upload_fails"):
                return Raw(503, b"<h1>503 Service Unavailable</h1>")
        return route(request)

    def upload(self, request):
        key = self._key(request, _parameter(request), "path")
        if len(request.body) > self.service.max_upload_bytes:
            return Raw(413, b"<h1>413 Request Entity Too Large</h1>")
        self.objects[key] = request.body
        return {}

    def multipart_init(self, request):
        initial_key = secrets.token_hex(8)
        self._uploads[initial_key, self._key(request, request.json(), "path")] = {}
        return {"initialKey": initial_key}

    def multipart_part(self, request):
        parameter = _parameter(request)
        parts = self._parts(request, parameter, "objectKey")
        if not 1 <= required(parameter, "number", int) < 10_000:
            raise Failure("number is out of range")
        if required(parameter, "partSize", int) != len(request.body):
            raise Failure("partSize is not the size of the body")
        if len(request.body) > self.service.max_upload_bytes:
            return Raw(413, b"<h1>413 Request Entity Too Large</h1>")
        receipt = secrets.token_hex(8)
        parts[parameter["number"]] = receipt, request.body
        return {"partString": receipt}

    def multipart_complete(self, request):
        body = request.json()
        parts = self._parts(request, body, "path")
        ordered = [parts.get(number, (None, b"")) for number in range(1, len(parts) + 1)]
        if required(body, "partString", list) != [receipt for receipt, _ in ordered]:
            raise Failure("partString must list every part, in order")
        self.objects[body["path"]] = b"".join(content for _, content in ordered)
        return {}

    def download(self, request):
        if "authorization" in request.headers:
            return Raw(400, b"<Error>A signed link takes no Authorization header</Error>")
        signature = request.query.get("signature")
        if (content := self._links.get(signature)) is None:
            return Raw(403, b"<Error>Request has expired</Error>")
        if self.service.quirks.links_expire:
            del self._links[signature]
        if self.service._meets("download_fails"):
            return Raw(503, b"<h1>503 Service Unavailable</h1>")
        if self.service._meets("download_cut"):
            return Raw(200, content[: len(content) // 2], {"Content-Length": len(content)})
        return Raw(200, content, {"Content-Type": "application/octet-stream"})

    def _key(self, request, body, field):
        key = required(body, field, str)
        if not key.startswith(self._grants[request.bearer]):
            raise Failure("the token does not cover this path", status=403)
        return key

    def _parts(self, request, body, field):
        parts = self._uploads.get((required(body, "initialKey", str), self._key(request, body, field)))
        if parts is None:
            raise Failure("no such upload")
        return parts


def _parameter(request):
    try:
        return dict(json.loads(base64.b64decode(request.headers.get("x-storage-param", ""), validate=True)))
    except (ValueError, TypeError):
        raise Failure("X-Storage-Param must be standard base64 of a JSON object") from None
