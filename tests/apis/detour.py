"""Where a prompt must never arrive: a server on loopback that stands for any other proxy."""

import threading
from contextlib import contextmanager
from socketserver import BaseRequestHandler, TCPServer
from types import SimpleNamespace

PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")


@contextmanager
def detour():
    """It keeps what it is sent, and passes nothing on. `variables` lead to it."""
    received = []

    class Keep(BaseRequestHandler):
        def handle(self):
            received.append(self.request.recv(4096))

    with TCPServer(("127.0.0.1", 0), Keep) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        url = f"http://127.0.0.1:{server.server_address[1]}"
        variables = dict.fromkeys(PROXIES, url) | {"NO_PROXY": "", "no_proxy": ""}
        try:
            yield SimpleNamespace(url=url, received=received, variables=variables)
        finally:
            server.shutdown()
