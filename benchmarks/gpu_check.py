"""Test the GPU path on this machine, then time it on real models' shapes. Needs no network and no install.

make gpu-check
python -m benchmarks.gpu_check --no-tests    # from the checkout, with PYTHONPATH=.:kernels:worker
"""

import argparse
import gc
import logging
import os
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton

from benchmarks.gpu_decode import time_decode
from benchmarks.gpu_experts import QWEN3_30B, TOY_EXPERTS, time_experts
from benchmarks.gpu_products import TORCH_INT4, UNQUANTIZED, time_layer
from quantserve_kernels.cuda.gpu import INTERPRETED, find_gpu
from quantserve_kernels.ops import Unusable
from tests.support.gpu_inputs import SCHEMES
from tests.support.gpu_model import LLAMA_3_8B, TOY

ROOT = Path(__file__).parents[1]
TEST_SECONDS = 270
LAST_START_SECONDS = 430  # no measurement starts later, so that all ends within 8 minutes
_TEST_BYTES = 6 * 2**30  # of GPU memory for each process, on average
_CELL = 26


def run_tests(files, at_once, seconds=TEST_SECONDS):
    """A process for each file: most of the time goes to compiling, and a fault spoils only its own CUDA context."""
    deadline = time.monotonic() + seconds

    def passes(file):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file]
        settings = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        try:
            left = max(0, deadline - time.monotonic())
            done = subprocess.run(command, cwd=ROOT, env=settings, timeout=left, capture_output=True, text=True)
        except subprocess.TimeoutExpired:
            print(f"\n{file.name} did not finish within the tests' {seconds} s.", flush=True)
            return False
        print(f"\n{file.name}\n{done.stdout}{done.stderr}", end="", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(at_once) as pool:
        return all(list(pool.map(passes, files)))


def run_gpu_tests(gpu):
    files = sorted(ROOT.glob("tests/gpu/test_*.py"), key=lambda file: -file.stat().st_size)  # roughly, longest first
    memory = 0 if INTERPRETED else torch.cuda.get_device_properties(gpu.device).total_memory
    return run_tests(files, max(1, min(len(os.sched_getaffinity(0)), memory // _TEST_BYTES)))


def table(title, columns, names, measure, describe, deadline):
    """The first name is the baseline. Returns how many rows were measured, were not run, and failed."""
    print(f"\n{title}\n{'':14}" + "".join(f"{column:>{_CELL}}" for column in columns), flush=True)
    baseline, outcomes = None, Counter()
    for name in names:
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("out of time")
            nbytes, seconds = measure(name)
        except (TimeoutError, torch.OutOfMemoryError) as error:
            cells = [f"not run: {type(error).__name__}"]
            outcomes["not run"] += 1
        except Exception:
            traceback.print_exc()
            cells = ["FAILED"]
            outcomes["FAILED"] += 1
        else:
            outcomes["measured"] += 1
            baseline = seconds if name == names[0] else baseline
            ratios = [f"{base / own:.2f}x" for base, own in zip(baseline, seconds, strict=True)] if baseline else None
            read = np.broadcast_to(nbytes, len(seconds))  # the same in all columns, unless experts are chosen
            cells = [
                f"{describe(own)} {read[index] / own / 1e9:5.0f} GB/s {ratios[index] if ratios else '-'}"
                for index, own in enumerate(seconds)
            ]
        print(f"{name:14}" + "".join(f"{cell:>{_CELL}}" for cell in cells), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return outcomes


def benchmark(gpu, deadline):
    config, rows, streams, context, steps = LLAMA_3_8B, (1, 16, 32, 128, 2048), (1, 32), 512, 100
    sizes, quantized = QWEN3_30B, ["int4", "nf4", "nvfp4", "fp8"]
    if INTERPRETED:
        config, rows, streams, context, steps = TOY, (1,), (2,), 3, 2
        sizes, quantized = TOY_EXPERTS, ["int4"]
    rivals = [TORCH_INT4] if gpu.has_bfloat16 else []
    products = table(
        "One layer's four products: time, weight bytes read, and speed over cuBLAS on unquantized weights",
        [f"{count} rows" for count in rows],
        [UNQUANTIZED, *rivals, *SCHEMES],
        partial(time_layer, gpu.device, config=config, row_counts=rows),
        lambda seconds: f"{seconds * 1e6:.0f} us",
        deadline,
    )
    experts = table(
        f"One layer's {sizes.experts} experts, checked against the reference; speed is over our own unquantized ones",
        [f"{count} tokens" for count in rows],
        [UNQUANTIZED, *quantized],
        partial(time_experts, gpu.device, sizes=sizes, token_counts=rows),
        lambda seconds: f"{seconds * 1e6:.0f} us",
        deadline,
    )
    decoding = table(
        f"One decode step of the whole model, after {context} tokens",
        [f"{count} streams" for count in streams],
        [UNQUANTIZED, *quantized],
        partial(time_decode, gpu.device, config=config, stream_counts=streams, context=context, steps=steps),
        lambda seconds: f"{seconds * 1e3:.2f} ms",
        deadline,
    )
    return products + experts + decoding


def main(arguments=None):
    deadline = time.monotonic() + LAST_START_SECONDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-tests", action="store_true", help="only run the benchmarks")
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        gpu = find_gpu(torch.device("cpu" if INTERPRETED else "cuda"))
    except Unusable:
        print("This needs an NVIDIA GPU, T4 or later. `make test` and `make gpu-compile` check what they can without.")
        return 1
    print(f"{gpu.name}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    if INTERPRETED:
        print("Toy sizes: these times mean nothing.")
    passed = options.no_tests or run_gpu_tests(gpu)
    rows = benchmark(gpu, deadline)
    tests = "not run" if options.no_tests else "passed" if passed else "FAILED"
    print(f"\nTests: {tests}. Benchmark rows: {', '.join(f'{count} {how}' for how, count in rows.items())}.")
    return int(not (passed and rows["measured"] and not rows["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())
