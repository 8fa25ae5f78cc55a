"""A package index and a conda channel on loopback, with packages that are made here."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PASSWORD = "s3cr3t-Pa55"


def wheel(name, version, requires=(), files=(), tag="py3-none-any"):
    """Its name and its content. Its module has `VERSION`, and a script of its name prints that."""
    record = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    contents = dict(files) or {f"{name}/__init__.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n"}
    contents |= {
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{record}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({} if files else {f"{record}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n"}),
    }
    contents[f"{record}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{record}/RECORD"])
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, content in contents.items():
            archive.writestr(zipfile.ZipInfo(path), content)
    return f"{name}-{version}-{tag}.whl", data.getvalue()


def conda_package(name, version, files):
    """Its record in a channel, and its content. `files` are all executable."""
    record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": [], "noarch": "generic"}
    paths = [{"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)} for path, text in files.items()]
    info = {"index.json": json.dumps(record), "files": "\n".join(files)}
    info["paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:bz2") as archive:
        for path, text in (files | {f"info/{name}": text for name, text in info.items()}).items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    content = data.getvalue()
    sums = {"md5": hashlib.md5(content).hexdigest(), "sha256": hashlib.sha256(content).hexdigest()}
    return record | sums | {"size": len(content), "subdir": "noarch"}, content


class Index(ThreadingHTTPServer):
    """`url` is the index, `private` the same behind a password, and `channel` the conda channel.

    `downloads` counts by file name. While `flowing` is clear, a download waits, and `is_asked` is set.
    """

    def __init__(self, wheels, conda_packages=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.records = dict(wheels), {}
        for record, content in conda_packages:
            name = f"{record['name']}-{record['version']}-0.tar.bz2"
            self.files[name], self.records[name] = content, record
        self.downloads, self.flowing, self.is_asked = Counter(), threading.Event(), threading.Event()
        self.flowing.set()
        host = f"127.0.0.1:{self.server_port}"
        self.url, self.channel = f"http://{host}/simple", f"http://{host}/channel"
        self.private = f"http://me:{{}}@{host}/private/simple".format

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Tests kill installers."""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        index, (*_, folder, name) = self.server, self.path.rstrip("/").split("/")
        if self.path.startswith("/private") and self.headers["Authorization"] != _BASIC:
            self.send_error(401)
        elif name in index.files:
            index.is_asked.set()
            index.flowing.wait()
            index.downloads[name] += 1
            self._send(index.files[name], "application/octet-stream")
        elif name == "repodata.json":
            records = index.records if folder == "noarch" else {}
            self._send(json.dumps({"info": {"subdir": folder}, "packages": records}).encode(), "application/json")
        elif folder == "simple" and (own := [each for each in index.files if each.startswith(f"{name}-")]):
            self._send(
                "<!DOCTYPE html>".join(["", "".join(f'<a href="{e}">{e}</a>' for e in own)]).encode(), "text/html"
            )
        else:
            self.send_error(404)

    def _send(self, content, kind):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


_BASIC = f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
