"""A threaded web server on a free loopback port."""

import socket
import ssl
import threading

from werkzeug.serving import ThreadedWSGIServer, WSGIRequestHandler


class QuietHandler(WSGIRequestHandler):
    def log_request(self, *_):
        pass


class LoopbackServer(ThreadedWSGIServer):
    """Has its port at once, so that the port can be configured before the application is imported."""

    def __init__(self, tls=None):
        super().__init__("127.0.0.1", 0, None, QuietHandler)
        self._tls = tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def start(self, app):
        self.app = app
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request, client_address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls is None:
            super().finish_request(request, client_address)
            return
        # The handshake is in the connection's own thread, so that a stalled client holds up no other.
        try:
            with self._tls.wrap_socket(request, server_side=True) as secure:
                super().finish_request(secure, client_address)
        except OSError as error:
            print(f"Connection given up: {error}")


def grid_tls(host_pem, ca_file):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(host_pem)
    context.load_verify_locations(ca_file)
    context.verify_mode = ssl.CERT_OPTIONAL
    context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
    return context
