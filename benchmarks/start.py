#!/usr/bin/env python3
"""Time a server's first and later starts, from its launch until /health is 200; print JSON.

    start.py [--rounds 3] [--port 8700] -- quantserve serve MODEL --quantization int4

It adds --port and --grpc-port to the command. A round begins with no kept reference, and starts the server twice.
One start that is not counted puts the model's files in the page cache, and compiles Python's. Standard library only.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
POLL_SECONDS = 0.05
LONGEST_START = 900
# A virtual machine gives freed memory back to its host within seconds. A start before that would find it too cheap.
REST_SECONDS = 10


def is_healthy(port: int) -> bool:
    try:
        with OPENER.open(f"http://127.0.0.1:{port}/health", timeout=5) as reply:
            return reply.status == 200
    except OSError:
        return False


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_start(command: list[str], port: int, references: str) -> tuple[float, float]:
    """Seconds until it is healthy, and the CPU seconds of its whole life."""
    time.sleep(REST_SECONDS)
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise SystemExit(f"Port {port} is in use. Give another with --port.")
    environment = {**os.environ, "QUANTSERVE_REFERENCE_CACHE": references}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    arguments = [*command, "--port", str(port), "--grpc-port", "0"]
    cpu_before = cpu_seconds()
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        server = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)
        try:
            while not is_healthy(port):
                if server.poll() is not None or time.perf_counter() - began > LONGEST_START:
                    log.seek(0)
                    raise SystemExit(f"The server did not become healthy:\n{log.read()}")
                time.sleep(POLL_SECONDS)
            seconds = time.perf_counter() - began
        finally:
            server.terminate()
            server.wait()
    return seconds, cpu_seconds() - cpu_before


def summary(starts: list[tuple[float, float]]) -> dict[str, object]:
    return {
        "seconds": round(statistics.median(seconds for seconds, _ in starts), 1),
        "cpu_seconds": round(statistics.median(cpu for _, cpu in starts), 1),
        "each": [round(seconds, 1) for seconds, _ in starts],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--port", type=int, default=8700)
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    time_start([*arguments.command, "--no-verify"], arguments.port, "off")
    first, second = [], []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as references:
            first.append(time_start(arguments.command, arguments.port, references))
            second.append(time_start(arguments.command, arguments.port, references))
    print(json.dumps({"first": summary(first), "second": summary(second)}))


if __name__ == "__main__":
    main()
