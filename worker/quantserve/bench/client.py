"""One timed, streamed request to an OpenAI-compatible server."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from quantserve.bench.workload import Workload, as_words
from quantserve.errors import QuantServeError


@dataclass(frozen=True)
class Target:
    name: str  # as it was typed
    url: str  # ends in /v1
    model: str


@dataclass
class Timing:
    arrivals: list[float] = field(default_factory=list)  # seconds from sending to each chunk of output
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class _BadAnswer(Exception):
    pass


def open_session(api_key: str | None, timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=timeout),
    )


async def find_target(session: aiohttp.ClientSession, name: str, url: str, model: str | None) -> Target:
    url = url.rstrip("/").removesuffix("/v1") + "/v1"
    if model:
        return Target(name, url, model)
    try:
        async with session.get(f"{url}/models") as reply:
            await _check_status(reply)
            models = [entry["id"] for entry in (await reply.json(content_type=None))["data"]]
    except (aiohttp.ClientError, TimeoutError, _BadAnswer) as error:
        raise QuantServeError(f"Cannot list the models of {url}: {error}. Check the URL and --api-key.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise QuantServeError(f"{url}/models is not an OpenAI model list. Check the URL, or give --model.") from error
    if not models:
        raise QuantServeError(f"{url} serves no model.")
    return Target(name, url, models[0])


async def time_request(session: aiohttp.ClientSession, target: Target, workload: Workload, prompt: list[int]) -> Timing:
    path, body = _request(target, workload, prompt)
    timing = Timing(input_tokens=len(prompt))
    start = time.perf_counter()
    try:
        async with session.post(target.url + path, json=body) as reply:
            await _check_status(reply)
            await _read_stream(reply, timing, start)
    except TimeoutError:
        timing.error = "the server fell silent (see --timeout)"
    except (aiohttp.ClientError, _BadAnswer, ValueError) as error:
        timing.error = str(error) or type(error).__name__
    timing.seconds = time.perf_counter() - start
    return timing


def _request(target: Target, workload: Workload, prompt: list[int]) -> tuple[str, dict[str, Any]]:
    body = {
        "model": target.model,
        "max_tokens": workload.output_len,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.ignore_eos:
        body["ignore_eos"] = True
    if workload.api == "chat":
        return "/chat/completions", body | {"messages": [{"role": "user", "content": as_words(prompt)}]}
    return "/completions", body | {"prompt": prompt}


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        raise _BadAnswer(f"HTTP {reply.status}: {(await reply.text(errors='replace')).strip()[:300]}")


async def _read_stream(reply: aiohttp.ClientResponse, timing: Timing, start: float) -> None:
    finished = False
    usage: dict[str, int] = {}
    async for line in reply.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        now = time.perf_counter() - start
        chunk = json.loads(data)
        if chunk.get("error"):
            raise _BadAnswer(f"error in the stream: {json.dumps(chunk['error'])[:300]}")
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            if _carries_output(choice) or (finished and not timing.arrivals):
                timing.arrivals.append(now)
    if not finished:
        raise _BadAnswer("the stream ended before the answer did")
    timing.input_tokens = usage.get("prompt_tokens", timing.input_tokens)
    timing.output_tokens = usage.get("completion_tokens", len(timing.arrivals))


def _carries_output(choice: dict[str, Any]) -> bool:
    """Servers announce the role before any token exists, and may send the finish reason on its own."""
    if "delta" in choice:
        return any(value for key, value in choice["delta"].items() if key != "role")
    return bool(choice.get("text")) or not choice.get("finish_reason")
