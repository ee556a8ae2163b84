"""A loopback TCP proxy that can stop forwarding without closing its connections."""

import socket
import threading
from contextlib import suppress


class StallingProxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._stalled_sockets = set()
        self._stalls_new_connections = False
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def rewrite_url(self, url):
        return url.replace(f":{self._server_port}", f":{self.port}")

    def stall_connections(self, including_new=False):
        self._stalls_new_connections = including_new
        self._stalled_sockets.update(self._sockets)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                if self._stalls_new_connections:
                    continue
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets.append(server)
                for endpoints in ((client, server), (server, client)):
                    threading.Thread(target=self._forward_bytes, args=endpoints, daemon=True).start()

    def _forward_bytes(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (content := source.recv(65536)) and source not in self._stalled_sockets:
                destination.sendall(content)
            if source not in self._stalled_sockets:
                destination.shutdown(socket.SHUT_WR)

    def close(self):
        for endpoint in (self._listener, *self._sockets):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)
            endpoint.close()
