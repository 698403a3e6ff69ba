"""What LoRA costs: the throughput of 16 streams over 8 adapters beside the base's, and the memory of 200 adapters.

    python -m benchmarks.adapters BASE [--registered 200] [FLAGS OF SERVE]

PEFT writes one adapter of rank 16 on every linear layer of BASE, which must be unquantized. Its copies are registered.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import peft
import psutil
import torch
import transformers

from benchmarks.load import Server, stream
from benchmarks.peers import start_server

STREAMS = 16
ADAPTERS = 8
TOKENS = 128


def write_adapter(base: str, folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    model.save_pretrained(folder)


def serve(processes: ExitStack, base: str, adapter: Path, count: int, flags: list[str]) -> Server:
    modules = [f"--lora-modules=a{index}={adapter}" for index in range(count)]
    command = [sys.executable, "-m", "quantserve", "serve", base, "--served-model-name=base", "--grpc-port=0"]
    return start_server(processes, *command, "--kv-cache-memory-bytes=512Mi", *modules, *flags)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--registered", type=int, default=200)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder)
        write_adapter(args.base, adapter)
        with ExitStack() as processes:
            server = serve(processes, args.base, adapter, ADAPTERS, flags)
            names = [f"a{index}" for index in range(ADAPTERS)]
            rounds = [(throughput(server, ["base"]), throughput(server, names)) for _ in range(args.rounds)]
            base, mixed = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(mixed / base for base, mixed in rounds)
            print(f"The base: {base:.0f} tokens/s. {ADAPTERS} adapters: {mixed:.0f}, or {ratio:.2f} of it.", flush=True)
        for count in (0, ADAPTERS, args.registered) if args.registered else ():
            with ExitStack() as processes:
                began = time.perf_counter()
                server = serve(processes, args.base, adapter, count, flags)
                seconds = time.perf_counter() - began
                for name in ["base"] * ADAPTERS + [f"a{index}" for index in range(count)]:
                    stream(server.base, name, 8, 2)
                print(f"{count} adapters: ready in {seconds:.0f} s, {anonymous_mib():.0f} MiB once each was asked.")


if __name__ == "__main__":
    main()
