"""Just enough of a STOMP broker for iDDS's runner to test its channel and publish a result."""

import json
import secrets
import socketserver
import threading
from collections import defaultdict
from queue import SimpleQueue


class Broker(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, settings, store):
        super().__init__(("127.0.0.1", 0), Session)
        self.settings, self.store = settings, store
        # By internal id. A message waits for its subscriber, who may be slow on a loaded machine.
        self.queues = defaultdict(SimpleQueue)
        self.advertisement = {
            "broker_type": "activemq",
            "brokers": f"127.0.0.1:{self.server_address[1]}",
            "broker_destination": "/topic/results",
            "broker_username": "idds",
            "broker_password": secrets.token_hex(8),
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Session(socketserver.BaseRequestHandler):
    def handle(self):
        for command, headers, body in self._frames():
            if command in ("CONNECT", "STOMP"):
                if headers.get("passcode") != self.server.advertisement["broker_password"]:
                    self._send("ERROR", {"message": "wrong password"})
                    return
                self._send("CONNECTED", {"version": "1.2", "heart-beat": "0,0"})
            elif command == "SUBSCRIBE":
                threading.Thread(target=self._deliver, args=[headers], daemon=True).start()
            elif command == "SEND":
                if self.server.settings.results == "stomp_copied":
                    self.server.store(headers, json.loads(body))
                self.server.queues[headers["internal_id"]].put(body)
            if "receipt" in headers:
                self._send("RECEIPT", {"receipt-id": headers["receipt"]})

    def _deliver(self, subscription):
        internal_id = subscription["selector"].split("'")[1]
        body = self.server.queues[internal_id].get()
        self._send("MESSAGE", {"subscription": subscription["id"], "message-id": internal_id}, body)

    def _frames(self):
        pending = b""
        while chunk := self.request.recv(65536):
            *frames, pending = (pending + chunk).split(b"\0")
            for frame in frames:
                head, _, body = frame.decode().lstrip("\n").partition("\n\n")
                command, *lines = head.split("\n")
                yield command, dict(line.split(":", 1) for line in lines), body

    def _send(self, command, headers, body=""):
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        self.request.sendall(f"{command}\n{lines}\n{body}\0".encode())
