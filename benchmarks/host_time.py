#!/usr/bin/env python3
"""The host's time a step, outside the kernels, while a server on this machine decodes 256 HTTP streams; print JSON.

    python -m benchmarks.host_time PORT
    python -m benchmarks.host_time --pretend-gpu

The second starts its own server, on the tests' pretend GPU, where no kernel runs and a step takes 10 ms.
The engine's thread makes every torch call that it would on a GPU, but on the host's memory and without the pretend
device's checks. It spins while it waits, as CUDA does. The driver's own time, for a step's two graphs, three copies and
three events, is not in the figure.

The streams share their context through the prefix cache, so that it fits and is read once. Times come from /metrics.
"""

import asyncio
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

STREAMS = 256
SETTLING_STEPS = 3  # the first step of a size records its graph
# At least so many. Multiples of 64, since a stream costs more in the step that gives it its next blocks.
TIMED_STEPS = 64
TIMED_PRETENDED_STEPS = 512
PRETENDED_STEP_SECONDS = 0.01  # about an 8B model's, for 256 streams on an H100
# Its kernels write nothing, so it is given a token that is text.
SAMPLING_TEXT = """
from quantserve_kernels.cuda import TritonOps
sample = TritonOps.sample
TritonOps.sample = lambda *given: sample(*given).fill_(1000)
"""


async def counters(client: aiohttp.ClientSession) -> dict[str, float]:
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    return {sample.name: sample.value for family in families for sample in family.samples}


async def time_steps(
    client: aiohttp.ClientSession, model: str, context: int, settings: dict[str, float], timed_steps: int
) -> dict[str, float]:
    prefix = random.Random(0).choices(range(300, 30000), k=context)
    started = [asyncio.Event() for _ in range(STREAMS)]

    async def stream(number: int) -> None:
        body = {"model": model, "prompt": [*prefix, 300 + number], "max_tokens": 2000, "ignore_eos": True}
        async with client.post("/v1/completions", json=body | settings | {"stream": True}) as reply:
            reply.raise_for_status()
            async for data in reply.content.iter_any():  # unparsed, since this client shares the server's cores
                if b"data: {" in data:
                    started[number].set()

    async def after_steps(steps: int) -> dict[str, float]:
        """By the engine's count: a server that falls behind puts several tokens in one event."""
        first = latest = await counters(client)
        while latest["vllm:num_requests_running"] == STREAMS:
            if latest["quantserve_engine_steps_total"] >= first["quantserve_engine_steps_total"] + steps:
                return latest
            await asyncio.sleep(0.2)
            latest = await counters(client)
        raise SystemExit(f"fewer than {STREAMS} streams ran at once: give the server more cache")

    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(stream(number)) for number in range(STREAMS)]
        await asyncio.gather(*(each.wait() for each in started))
        before = await after_steps(SETTLING_STEPS)
        after = await after_steps(timed_steps)
        for task in streams:
            task.cancel()

    def grown(name: str) -> float:
        return after[f"quantserve_engine_{name}_total"] - before[f"quantserve_engine_{name}_total"]

    return {
        "step_ms": round(1000 * grown("step_seconds") / grown("steps"), 2),
        "host_ms": round(1000 * (grown("step_seconds") - grown("kernel_seconds")) / grown("steps"), 2),
    }


async def measure(url: str, timed_steps: int) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as client:
        model = (await (await client.get("/v1/models")).json())["data"][0]["id"]
        for context in (400, 4000):
            for penalty in (1.0, 1.1):
                settings = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": penalty}
                found = await time_steps(client, model, context, settings, timed_steps)
                print(json.dumps({"context": context, "repetition_penalty": penalty, **found}), flush=True)


def give_engine_a_core(server_pid: int) -> None:
    """On a small machine, the server and this client would otherwise take turns with it."""
    own, *others = sorted(os.sched_getaffinity(0))
    server = psutil.Process(server_pid)
    for process in (psutil.Process(), server, *server.children()):
        is_engine = "engine_process" in " ".join(process.cmdline())
        for thread in process.threads():
            os.sched_setaffinity(thread.id, [own] if is_engine else others)


def measure_on_pretend_gpu() -> None:
    from tests.support import pretend_cuda
    from tests.support.fixtures import SMOL
    from tests.support.serve_process import serve_process

    flags = ["--device", "cuda", "--quantization", "int4", "--no-verify", "--kv-cache-memory-bytes", "8Gi"]
    with tempfile.TemporaryDirectory() as folder:
        environment = pretend_cuda.environment(
            Path(folder), step_seconds=PRETENDED_STEP_SECONDS, unchecked_thread="engine", more=SAMPLING_TEXT
        )
        with serve_process(SMOL, *flags, env=environment) as server:
            give_engine_a_core(server.process.pid)
            asyncio.run(measure(server.url, TIMED_PRETENDED_STEPS))


if __name__ == "__main__":
    if sys.argv[1] == "--pretend-gpu":
        measure_on_pretend_gpu()
    else:
        asyncio.run(measure(f"http://127.0.0.1:{sys.argv[1]}", TIMED_STEPS))
