"""What LoRA costs: 16 streams over 8 adapters beside the base's, adding one under a stream, and the memory of 200.

    python -m benchmarks.adapters BASE [--registered 200] [FLAGS OF SERVE]

PEFT writes one adapter of rank 16 on every linear layer of BASE, which must be unquantized. Its copies are registered.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.request import Request

import peft
import psutil
import torch
import transformers

from benchmarks.load import OPENER, Server, stream
from benchmarks.peers import start_server

STREAMS = 16
ADAPTERS = 8
TOKENS = 128

# A cache becomes resident little by little, so a large one would count for more the longer a start takes.
SMALL_CACHE = ("--kv-cache-memory-bytes=16Mi", "--max-model-len=256")

Serve = Callable[..., Server]  # `serve`, given its first three arguments


def write_adapter(base: str, folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    model.save_pretrained(folder)


def serve(base: str, adapter: Path, flags: list[str], processes: ExitStack, count: int, *more: str) -> Server:
    modules = [f"--lora-modules=a{index}={adapter}" for index in range(count)]
    command = [sys.executable, "-m", "quantserve", "serve", base, "--served-model-name=base", "--grpc-port=0"]
    return start_server(processes, *command, "--kv-cache-memory-bytes=512Mi", *modules, *flags, *more)


def throughput(server: Server, models: list[str]) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda index: stream(server.base, models[index % len(models)], TOKENS, TOKENS), range(STREAMS)))
    return STREAMS * TOKENS / (time.perf_counter() - began)


def anonymous_mib() -> float:
    """Of the running server. Pages of mapped files are left out, since the system takes them back."""
    (server,) = (child for child in psutil.Process(os.getpid()).children() if "serve" in child.cmdline())
    memory = server.memory_info()
    return (memory.rss - memory.shared) / 2**20


def compare_throughput(serve_with: Serve, rounds: int) -> None:
    with ExitStack() as processes:
        server = serve_with(processes, ADAPTERS)
        names = [f"a{index}" for index in range(ADAPTERS)]
        pairs = [(throughput(server, ["base"]), throughput(server, names)) for _ in range(rounds)]
    base, mixed = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(mixed / base for base, mixed in pairs)
    print(f"The base: {base:.0f} tokens/s. {ADAPTERS} adapters: {mixed:.0f}, or {ratio:.2f} of it.", flush=True)


def token_gaps(server: Server, is_done: Callable[[], bool]) -> list[float]:
    """The seconds between the events of one stream after another, on the base."""
    body = {"model": "base", "prompt": "Once", "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    request = Request(f"{server.base}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    gaps: list[float] = []
    while not is_done():
        with OPENER.open(request) as reply:
            times = [time.perf_counter() for line in reply if line.startswith(b"data: {")]
        gaps += (later - earlier for earlier, later in pairwise(times))
    return gaps


def wait_until_served(server: Server, name: str) -> float:
    began = time.perf_counter()
    while name not in [model["id"] for model in json.load(OPENER.open(f"{server.base}/v1/models"))["data"]]:
        time.sleep(0.1)
    return time.perf_counter() - began


def add_under_a_stream(serve_with: Serve, adapter: Path) -> None:
    wanted = adapter / "wanted.json"
    os.environ["QUANTSERVE_ADAPTERS_FILE"] = str(wanted)
    with ExitStack() as processes, ThreadPoolExecutor(1) as pool:
        server = serve_with(processes, 0)
        before = token_gaps(server, pool.submit(time.sleep, 5).done)
        wanted.write_text(json.dumps({"adapters": [{"name": "new", "source": str(adapter)}]}))
        served = pool.submit(wait_until_served, server, "new")
        during = token_gaps(server, served.done)
    del os.environ["QUANTSERVE_ADAPTERS_FILE"]
    print(f"An adapter that is added is served after {served.result():.1f} s.")
    for when, gaps in ("Before", before), ("Meanwhile", during):
        print(f"{when}, a token takes {1000 * statistics.mean(gaps):.1f} ms, and at most {1000 * max(gaps):.0f}.")


def measure_memory(serve_with: Serve, count: int) -> None:
    with ExitStack() as processes:
        began = time.perf_counter()
        server = serve_with(processes, count, *SMALL_CACHE)
        seconds = time.perf_counter() - began
        for name in ["base"] * ADAPTERS + [f"a{index}" for index in range(count)]:
            stream(server.base, name, 8, 2)
        print(f"{count} adapters: ready in {seconds:.0f} s, {anonymous_mib():.0f} MiB once each was asked.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("--rounds", type=int, default=5, help="of throughput; 0 leaves it out")
    parser.add_argument("--registered", type=int, default=200, help="0 leaves memory out")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder)
        write_adapter(args.base, adapter)
        serve_with = partial(serve, args.base, adapter, flags)
        if args.rounds:
            compare_throughput(serve_with, args.rounds)
        add_under_a_stream(serve_with, adapter)
        for count in (0, ADAPTERS, args.registered) if args.registered else ():
            measure_memory(serve_with, count)


if __name__ == "__main__":
    main()
