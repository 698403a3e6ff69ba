"""A `quantserve serve` that lasts as long as a `with` block."""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from quantserve.errors import QuantServeError

HOST = "127.0.0.1"
STOP_SECONDS = 20


@contextmanager
def serving(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Yield the server's URL once it is healthy. What it prints goes to our stderr."""
    port, grpc_port = free_ports(2)
    command = [sys.executable, "-m", "quantserve", "serve", model, *flags]
    command += ["--host", HOST, "--port", str(port), "--grpc-port", str(grpc_port)]
    with subprocess.Popen(command, stdout=sys.__stderr__) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    raise QuantServeError(f"The server for {model} did not start; its own message is above.")
                time.sleep(0.2)
            yield f"http://{HOST}:{port}"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_healthy(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
