#!/usr/bin/env python3
"""The host's time a step, outside the kernels, while a server on this machine decodes 256 HTTP streams; print JSON.

    host_time.py PORT

The streams share their context through the prefix cache, so that it fits and is read once. Times come from /metrics.
"""

import asyncio
import json
import random
import sys

import httpx
from prometheus_client.parser import text_string_to_metric_families

STREAMS = 256
SETTLING_STEPS = 3  # the first step of a size records its graph
TIMED_STEPS = 32  # a multiple of a block, since a step that begins one costs more


async def counters(client: httpx.AsyncClient) -> dict[str, float]:
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return {sample.name: sample.value for family in families for sample in family.samples}


async def host_ms(client: httpx.AsyncClient, model: str, context: int, settings: dict[str, float]) -> float:
    prefix = random.Random(0).choices(range(300, 30000), k=context)
    events = [0] * STREAMS

    async def stream(number: int) -> None:
        body = {"model": model, "prompt": [*prefix, 300 + number], "max_tokens": 1000, "ignore_eos": True}
        async with client.stream("POST", "/v1/completions", json=body | settings | {"stream": True}) as reply:
            reply.raise_for_status()
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    events[number] += 1

    async def after_steps(steps: int) -> dict[str, float]:
        wanted = events[0] + steps
        while events[0] < wanted:
            await asyncio.sleep(0.05)
        return await counters(client)

    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(stream(number)) for number in range(STREAMS)]
        while not all(events):
            await asyncio.sleep(0.05)
        before = await after_steps(SETTLING_STEPS)
        after = await after_steps(TIMED_STEPS)
        for task in streams:
            task.cancel()
    if {before["vllm:num_requests_running"], after["vllm:num_requests_running"]} != {STREAMS}:
        raise SystemExit(f"fewer than {STREAMS} streams ran at once: give the server more cache")

    def grown(name: str) -> float:
        return after[f"quantserve_engine_{name}_total"] - before[f"quantserve_engine_{name}_total"]

    return round(1000 * (grown("step_seconds") - grown("kernel_seconds")) / grown("steps"), 2)


async def measure(port: int) -> None:
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600, limits=limits) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        for context in (400, 4000):
            for penalty in (1.0, 1.1):
                settings = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": penalty}
                found = await host_ms(client, model, context, settings)
                print(json.dumps({"context": context, "repetition_penalty": penalty, "host_ms": found}), flush=True)


if __name__ == "__main__":
    asyncio.run(measure(int(sys.argv[1])))
