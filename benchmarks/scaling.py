#!/usr/bin/env python3
"""How the engine's speed and memory change with streams, context and time. Linux only.

scaling.py MODEL[:QUANTIZATION] [streams] [context] [memory]
"""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path

from timing import Stream, random_prompt, start

from quantserve.plan.memory import kv_bytes_per_token
from quantserve.replica.replica import Replica

CACHE_BYTES = 2**30
Figures = dict[str, object]


def streams(replica: Replica) -> Figures:
    """Decode speed, and the host's share of a step, while all of the streams are decoding."""
    engine, figures = replica.engine, {}
    for count, steps in ((1, 100), (16, 24), (64, 16), (160, 16), (256, 16)):
        running = [Stream(engine, random_prompt(2), 1000) for _ in range(count)]
        running[-1].started.wait()
        marks = []
        for tokens in (3, 3 + steps):  # the first steps of a size record its graph
            while len(running[-1].times) < tokens:
                time.sleep(0.05)
            marks.append((engine.stats.steps, engine.stats.step_seconds, engine.stats.kernel_seconds))
        for stream in running:
            engine.cancel(stream.request.id)
        taken, seconds, in_kernels = (after - before for before, after in zip(*marks, strict=True))
        host_ms = 1000 * (seconds - in_kernels) / taken
        figures[str(count)] = {"tokens_per_s": round(count * taken / seconds, 1), "host_ms": round(host_ms, 2)}
    return figures


def context(replica: Replica) -> Figures:
    engine, prefix, long_prompt = replica.engine, random_prompt(2000), random_prompt(4000)
    cold, cached = (Stream(engine, prefix + random_prompt(16), 1).wait() for _ in range(2))

    bystander = Stream(engine, random_prompt(16), 1000)
    bystander.started.wait()
    prefill = Stream(engine, long_prompt, 1).wait()
    engine.cancel(bystander.request.id)
    meanwhile = [moment for moment in bystander.times if prefill.sent < moment < prefill.times[0]]

    short, long = (Stream(engine, long_prompt[:length], 40).wait() for length in (400, 4000))
    plan = replica.plan
    return {
        "first_token_s": {"cold": round(cold.first_token_seconds, 3), "cached": round(cached.first_token_seconds, 3)},
        "bystander": {"tokens": len(meanwhile), "longest_gap_s": round(max(b - a for a, b in pairwise(meanwhile)), 2)},
        "step_ms": {"400": round(1000 * short.step_seconds, 2), "4000": round(1000 * long.step_seconds, 2)},
        "cache_mb": {
            str(length): round(length * kv_bytes_per_token(plan, plan.ranks[0].spec) / 1e6) for length in (400, 4000)
        },
    }


def memory(replica: Replica) -> Figures:
    """Resident megabytes beyond the weights and the cache, over 10,000 short requests in waves of every size."""
    budget, figures, served = replica.plan.ranks[0].weight_bytes + CACHE_BYTES, {}, 0
    for checkpoint in (0, 1000, 4000, 7000, 10000):
        while served < checkpoint:
            wave = [Stream(replica.engine, random_prompt(2), 2) for _ in range(served % 250 + 1)]
            served += len([stream.wait() for stream in wave])
        resident = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmRSS" in line)
        figures[str(checkpoint)] = round((int(resident.split()[1]) * 1024 - budget) / 1e6)
    return figures


if __name__ == "__main__":
    model, _, scheme = sys.argv[1].partition(":")
    with start(model, quantization=scheme or None, kv_cache_memory_bytes=CACHE_BYTES) as started:
        for measure in (streams, context, memory):
            if measure.__name__ in sys.argv[2:] or len(sys.argv) == 2:
                print(measure.__name__, json.dumps(measure(started)), flush=True)
