"""Time quantserve beside llama.cpp, ik_llama.cpp and OpenVINO, on the workloads of load.py.

    python -m benchmarks.peers MODEL GGUF --llama-server PATH [--ik-bench PATH] [--openvino-python PATH]

quantserve serves MODEL and the peers read GGUF. The engines take turns, so that a drifting machine slows them alike.
It prints each one's median, and the median over rounds of quantserve's ratio to the best peer.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import OPENER, Server

THREADS = str(len(os.sched_getaffinity(0)))


def start_server(processes: ExitStack, *command: str) -> Server:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = subprocess.DEVNULL
    arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
    process = processes.enter_context(subprocess.Popen(arguments, stdout=quiet, stderr=quiet))
    processes.callback(process.terminate)
    while process.poll() is None:
        try:
            OPENER.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
            return Server(port)
        except OSError:
            time.sleep(0.2)
    raise SystemExit(f"This ended with status {process.returncode}; run it to see why: {' '.join(arguments)}")


class BatchedBench:
    """ik_llama.cpp's own benchmark, with its weights repacked. It pays for no server and no sampling."""

    def __init__(self, program: str, gguf: str) -> None:
        self._command = [os.path.abspath(program), "-m", os.path.abspath(gguf), "-t", THREADS, "-rtr", "-c", "4096"]

    def _run(self, prompt_tokens: int, output_tokens: int, streams: int) -> dict[str, str]:
        lengths = ["-npp", str(prompt_tokens), "-ntg", str(output_tokens), "-npl", str(streams)]
        with tempfile.TemporaryDirectory() as logs:  # it leaves llama.log where it runs
            printed = subprocess.check_output([*self._command, *lengths], cwd=logs, stderr=subprocess.STDOUT, text=True)
        table = [line.split("|") for line in printed.splitlines() if line.startswith("|")]
        return {name.strip(): value for name, value in zip(table[0], table[-1], strict=True)}

    def decode(self) -> float:
        return float(self._run(128, 128, 1)["S_TG t/s"])

    def prefill(self) -> float:
        return float(self._run(1024, 1, 1)["S_PP t/s"])

    def batch(self) -> float:
        return 16 * 128 / float(self._run(128, 128, 16)["T s"])


class OpenVino:
    """It runs in a Python of its own, and with no network, since it has telemetry."""

    def __init__(self, processes: ExitStack, python: str, gguf: str) -> None:
        script = str(Path(__file__).with_name("openvino_peer.py"))
        command = ["unshare", "--map-root-user", "--net", python, script, gguf, THREADS]
        pipe = subprocess.PIPE
        self._process = processes.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        self._run(32, 8, 1)

    def _run(self, prompt_tokens: int, output_tokens: int, streams: int) -> list[float]:
        assert self._process.stdin and self._process.stdout
        print(prompt_tokens, output_tokens, streams, file=self._process.stdin, flush=True)
        return next(json.loads(line) for line in self._process.stdout if line.startswith("[") and line[1].isdigit())

    def decode(self) -> float:
        first, last = self._run(128, 128, 1)
        return 127 / (last - first)

    def prefill(self) -> float:
        return 1024 / self._run(1024, 1, 1)[1]

    def batch(self) -> float:
        return 16 * 128 / self._run(128, 128, 16)[1]


Contender = Server | BatchedBench | OpenVino


def compare(engines: dict[str, Contender], workload: str, rounds: int) -> dict[str, float]:
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            rates[name].append(getattr(engine, workload)())
    ours, *peers = rates.values()
    best = max(peers, key=statistics.median)
    ratios = [our / their for our, their in zip(ours, best, strict=True)]
    figures = {name: round(statistics.median(found), 1) for name, found in rates.items()}
    spread = {"ratio": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
    return figures | {name: round(ratio, 2) for name, ratio in spread.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--ik-bench", help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--openvino-python", help="a Python that has openvino-genai")
    parser.add_argument("--rounds", type=int, nargs=3, default=[5, 3, 3], metavar=("DECODE", "PREFILL", "BATCH"))
    args = parser.parse_args()
    with ExitStack() as processes:
        llama_flags = ["-m", args.gguf, "-t", THREADS, "-np", "16", "-c", "20480", "--cache-ram", "0"]
        engines: dict[str, Contender] = {
            "quantserve": start_server(processes, sys.executable, "-m", "quantserve", "serve", args.model),
            "llama.cpp": start_server(processes, args.llama_server, *llama_flags),
        }
        if args.ik_bench:
            engines["ik_llama.cpp"] = BatchedBench(args.ik_bench, args.gguf)
        if args.openvino_python:
            engines["OpenVINO"] = OpenVino(processes, args.openvino_python, args.gguf)
        for workload, rounds in zip(("decode", "prefill", "batch"), args.rounds, strict=True):
            if rounds:
                print(workload, json.dumps(compare(engines, workload, rounds)), flush=True)


if __name__ == "__main__":
    main()
