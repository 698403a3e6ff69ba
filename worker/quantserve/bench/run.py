"""Rounds of load, taking the servers in turn so that a noisy machine treats them alike."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass, field, replace

import aiohttp
from rich.markup import escape as escape_markup
from rich.progress import Progress, TaskID

from quantserve.bench.client import Target, Timing, find_target, open_session, time_request
from quantserve.bench.workload import TOKEN_IDS, Arrival, Workload, draw_round
from quantserve.errors import QuantServeError
from quantserve.escaping import escape_line

WARM_UP_TOKENS = 8


@dataclass
class Measurement:
    target: Target
    timings: list[Timing] = field(default_factory=list)
    seconds: float = 0.0


async def measure(
    servers: list[tuple[str, str]],
    workload: Workload,
    progress: Progress,
    *,
    model: str | None,
    api_key: str | None,
    timeout: float,
) -> list[Measurement]:
    """Run the workload on each (name, URL). Without `model`, each is asked for the first that it lists."""
    rng = random.Random(workload.seed)
    rounds = workload.rounds or (3 if len(servers) > 1 else 1)
    async with open_session(api_key, timeout) as session:
        results = [Measurement(await find_target(session, name, url, model)) for name, url in servers]
        for result in results:
            await _warm_up(session, result.target, workload, rng)
        turns = []
        for result in results:
            label = escape_markup(escape_line(result.target.name))
            turns.append((result, progress.add_task(label, total=rounds * workload.requests)))
        for _ in range(rounds):
            for result, bar in turns:
                # Each turn has prompts of its own: two URLs may lead to one prefix cache.
                await _run_round(session, result, workload, draw_round(workload, rng), progress, bar)
            turns.reverse()
    return results


async def _warm_up(session: aiohttp.ClientSession, target: Target, workload: Workload, rng: random.Random) -> None:
    short = replace(workload, output_len=min(workload.output_len, WARM_UP_TOKENS))
    timing = await time_request(session, target, short, rng.choices(TOKEN_IDS, k=WARM_UP_TOKENS))
    if timing.error:
        raise QuantServeError(
            f"{target.name} failed the first request: {timing.error}\n"
            "If it takes no token ids or no ignore_eos, try --api chat and --no-ignore-eos."
        )


async def _run_round(
    session: aiohttp.ClientSession,
    result: Measurement,
    workload: Workload,
    arrivals: list[Arrival],
    progress: Progress,
    bar: TaskID,
) -> None:
    slots = asyncio.Semaphore(workload.concurrency)

    async def send(arrival: Arrival) -> None:
        await asyncio.sleep(arrival.seconds)
        async with slots:
            result.timings.append(await time_request(session, result.target, workload, arrival.prompt))
        progress.advance(bar)

    start = time.perf_counter()
    await asyncio.gather(*map(send, arrivals))
    result.seconds += time.perf_counter() - start
