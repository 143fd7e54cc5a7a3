"""Connects every rank to rank 0 by a non-blocking heartbeat socket, which shows if a peer exits.

A collective cannot say which rank it waits for, and torch's store blocks when a link is cut.
"""

import json
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

_SECONDS_TO_CONNECT = 10
_HELLO_BYTES = 64


class HeartbeatSocket:
    """Carries a rank's state as JSON lines, of which only the newest matters."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.is_closed = False
        self._connection, self._unfinished, self._sending = connection, b"", threading.Lock()

    def send(self, state: dict[str, Any]) -> None:
        with self._sending, suppress(OSError):
            self._connection.sendall(json.dumps(state).encode() + b"\n")

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def receive(self) -> dict[str, Any] | None:
        """Return the newest state that has arrived since the last call, if any."""
        received = self._unfinished
        try:
            while chunk := self._connection.recv(2**16):
                received += chunk
            self.is_closed = True
        except BlockingIOError:
            pass
        except OSError:
            self.is_closed = True
        *lines, self._unfinished = received.split(b"\n")
        with suppress(IndexError, ValueError):  # None came, or a full buffer truncated it.
            return dict(json.loads(lines[-1]))
        return None


def connect(
    rank: int, addresses: Sequence[str], gather: Callable[[Any], list[Any]]
) -> dict[int, HeartbeatSocket]:
    """Return the sockets by peer: rank 0 has one to every other rank, and they have one to it.

    `addresses` are rank 0's, the likeliest first. If any rank cannot connect, all get no sockets.
    """
    connections: dict[int, socket.socket] = {}
    with ExitStack() as stack:
        endpoint = None
        if rank == 0:
            listener = stack.enter_context(_listen(addresses[0]))
            endpoint = (addresses, listener.getsockname()[1], secrets.token_hex(16))
        (addresses, port, password), *others = gather(endpoint)
        with suppress(OSError):
            if rank == 0:
                connections = _accept(listener, len(others), password)
            else:
                connections = {0: _dial(addresses, port, f"{password} {rank}")}
    if not all(gather(bool(connections))):
        return {}
    return {peer: HeartbeatSocket(connection) for peer, connection in connections.items()}


def _listen(address: str) -> socket.socket:
    if address in ("localhost", "127.0.0.1"):
        return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6
    )


def _accept(listener: socket.socket, count: int, password: str) -> dict[int, socket.socket]:
    connections: dict[int, socket.socket] = {}
    listener.settimeout(3 * _SECONDS_TO_CONNECT)
    while len(connections) < count:
        connection, _ = listener.accept()
        connection.settimeout(_SECONDS_TO_CONNECT)
        with suppress(OSError, ValueError):  # Ignore strangers, such as a port scanner.
            word, rank = connection.recv(_HELLO_BYTES).split()
            if word == password.encode():
                connections[int(rank)] = connection
    return connections


def _dial(addresses: Sequence[str], port: int, hello: str) -> socket.socket:
    for address in addresses:
        with suppress(OSError):
            connection = socket.create_connection((address, port), _SECONDS_TO_CONNECT)
            connection.sendall(hello.ljust(_HELLO_BYTES).encode())
            return connection
    raise ConnectionError(f"rank 0 is at none of {addresses}")
