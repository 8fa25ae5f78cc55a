"""A proxy in front of the real slurmrestd, which counts requests and makes them go wrong."""

import contextlib
import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class RestProxy:
    """Requests are matched, and listed in `calls`, as text such as "GET /slurm/v0.0.42/jobs"."""

    def __init__(self, port):
        self._target, self._lock = port, threading.Lock()
        self.calls, self._faults = [], []

    def __enter__(self):
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if reply := proxy._serve(self.command, self.path, dict(self.headers), body):
                    with contextlib.suppress(ConnectionError):
                        self.send_response(reply[0])
                        self.send_header("Content-Length", str(len(reply[1])))
                        self.end_headers()
                        self.wfile.write(reply[1])

            do_GET = do_POST = do_DELETE = handle_any

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()

    def count(self, pattern):
        return sum(bool(re.search(pattern, call)) for call in self.calls)

    def answer(self, pattern, status, body, times=None):
        """In slurmrestd's place."""
        self._arm(pattern, times, lambda forward, sent: (status, body))

    def lose_reply(self, pattern, times=1):
        self._arm(pattern, times, lambda forward, sent: forward(sent) and None)

    def rewrite(self, pattern, old, new, times=1):
        """Change the request on its way."""
        self._arm(pattern, times, lambda forward, sent: forward(sent.replace(old, new, 1)))

    def hold(self, pattern):
        """Hang up on the next one. Returns the function that lets it arrive, late."""
        held = []
        self._arm(pattern, 1, lambda forward, sent: held.append(lambda: forward(sent)))
        return lambda: held.pop()()

    def lift(self):
        self._faults = []

    def reset(self):
        self.calls, self._faults = [], []

    def _arm(self, pattern, times, act):
        self._faults.append([pattern, times or float("inf"), act])

    def _serve(self, method, path, headers, body):
        def forward(sent):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._target)) as daemon:
                daemon.request(method, path, sent or None, {k: v for k, v in headers.items() if k != "Content-Length"})
                reply = daemon.getresponse()
                return reply.status, reply.read()

        with self._lock:
            self.calls.append(call := f"{method} {path}")
            fault = next((each for each in self._faults if each[1] and re.search(each[0], call)), None)
            if fault:
                fault[1] -= 1
        return fault[2](forward, body) if fault else forward(body)
