"""Real HAProxy with our configuration, before servers that say what a guest would."""

import socket
import socketserver
import threading
from contextlib import ExitStack, suppress

import pytest

from otro_base.errors import ToolError
from otro_provisioning.fleet import Fleet
from tests.provisioning.local import balancer, inventory_of
from tests.provisioning.site import loopback_variables
from tests.service.servers import wait_until


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True


class Replica:
    def __init__(self, stack, replica):
        self.name, self.state, self.ending = replica.name, "ready", threading.Event()
        for port, handle in (replica.tenant_port, self.serve), (replica.operator_port, self.check):
            server = stack.enter_context(Server(("127.0.0.1", port), handle))
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            stack.callback(server.shutdown)
        stack.callback(self.ending.set)

    def serve(self, connection, *_):
        with suppress(OSError):
            while connection.recv(1):
                connection.sendall(self.name.encode())

    def check(self, connection, *_):
        with suppress(OSError):
            connection.recv(1000)
            if (state := self.state) == "silent":
                self.ending.wait()
            head = f"HTTP/1.1 {200 if state == 'ready' else 503} X\r\nContent-Length: {len(state)}"
            connection.sendall(f"{head}\r\n\r\n{state}".encode())


def answer(connection):
    with suppress(OSError):
        connection.sendall(b"?")
        return connection.recv(100).decode()
    return ""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_a_replica_that_is_not_ready_keeps_its_streams_and_a_silent_one_loses_them(stack, tmp_path):
    def connect():
        address = "127.0.0.1", fleet.inventory.balancers["a"].port
        return stack.enter_context(socket.create_connection(address, timeout=60))

    def becomes(replica, state):
        replica.state = state
        wait_until(lambda: fleet.in_rotation("a")[replica.name] == (state == "ready"))

    def listens():
        with suppress(ToolError):
            return fleet.in_rotation("a")

    fleet = Fleet(inventory_of(loopback_variables(tmp_path)))
    a, b = (Replica(stack, replica) for replica in fleet.inventory.replicas)
    stack.enter_context(balancer(fleet, tmp_path / "haproxy.cfg", check_seconds=2))
    wait_until(listens)
    streams = {answer(stream): stream for stream in [connect(), connect()]}

    for state in ("draining", "collateral_expired"):
        becomes(a, "ready")
        becomes(a, state)
        assert {answer(connect()) for _ in range(4)} == {b.name}
        assert answer(streams[a.name]) == a.name

    becomes(b, "draining")
    wait_until(lambda: answer(connect()) == a.name)
    assert answer(streams[b.name]) == b.name
    b.state = "silent"
    assert not streams[b.name].recv(1)
    assert answer(streams[a.name]) == a.name
