"""Python objects over a socket pair, or a TCP connection whose two ends have proved that they share a key.

`multiprocessing.connection` would do less. On Python 3.11 it has no IPv6 and its handshake no timeout, and its proof
does not say which end made it, so a false listener could have one caller answer another's challenge.
"""

from __future__ import annotations

import contextlib
import hmac
import logging
import pickle
import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 10


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=_family(host))


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class Channel:
    """Any thread may send, and one may receive. Both raise OSError once the connection is gone."""

    def __init__(self, connection: socket.socket) -> None:
        """Directly, only for an end of a socket pair, which nobody else can reach."""
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    @property
    def own_address(self) -> str:
        return self._socket.getsockname()[0]

    @classmethod
    def connect(cls, address: tuple[str, int], key: str) -> Channel:
        return cls._over_tcp(socket.create_connection(address, _HANDSHAKE_SECONDS), key, b"caller", b"listener")

    @classmethod
    def accept(cls, listener: socket.socket, key: str, seconds: float) -> Channel | None:
        """None if nobody who has the key called in that time."""
        listener.settimeout(seconds)
        try:
            connection, peer = listener.accept()
        except TimeoutError:
            return None
        return cls.admit(connection, peer[0], key)

    @classmethod
    def admit(cls, connection: socket.socket, peer: str, key: str) -> Channel | None:
        """None if the caller does not have the key."""
        try:
            return cls._over_tcp(connection, key, b"listener", b"caller")
        except OSError as error:
            log.warning("Turned away a connection from %s: %s", peer, error)
            return None

    def send(self, message: Any) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, frame: bytes) -> None:
        with self._sending:
            self._socket.sendall(frame)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def close(self) -> None:
        """Also wakes threads that are blocked on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()

    @classmethod
    def _over_tcp(cls, connection: socket.socket, key: str, role: bytes, peer_role: bytes) -> Channel:
        channel = cls(connection)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel._authenticate(key.encode(), role, peer_role)
        except OSError:
            channel.close()
            raise
        return channel

    def _authenticate(self, key: bytes, role: bytes, peer_role: bytes) -> None:
        self.set_timeout(_HANDSHAKE_SECONDS)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        self._socket.sendall(nonce)
        self._socket.sendall(hmac.digest(key, role + self._read(_NONCE_BYTES), "sha256"))
        expected = hmac.digest(key, peer_role + nonce, "sha256")
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise PermissionError("the other end has another key")
        self.set_timeout(None)

    def _read(self, count: int) -> bytes:
        try:
            data = self._reader.read(count)
        except ValueError:  # closed by another thread
            data = b""
        if len(data) < count:
            raise ConnectionError("the connection was closed")
        return data


class ChannelServer(socketserver.ThreadingTCPServer):
    """Hands each caller that proves the key to `serve`. Each has a thread of its own, so a stranger delays nobody."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: tuple[str, int], key: str, serve: Callable[[Channel], None]) -> None:
        self.address_family = _family(address[0])
        super().__init__(address, socketserver.BaseRequestHandler)
        self.address: tuple[str, int] = self.socket.getsockname()[:2]
        self._key = key
        self._serve = serve
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        if channel := Channel.admit(request, client_address[0], self._key):
            with contextlib.closing(channel):
                self._serve(channel)

    def close(self) -> None:
        """Takes no more callers. Open channels stay open."""
        self.shutdown()
        self.server_close()


def encode(message: Any) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload
