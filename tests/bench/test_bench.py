"""`quantserve bench` against a server whose pace and faults the test sets."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from rich.console import Console
from rich.progress import Progress

from quantserve.bench.client import Target, Timing
from quantserve.bench.report import as_table, summarize
from quantserve.bench.run import Measurement, measure
from quantserve.bench.workload import Workload, draw_round
from quantserve.errors import OptionError, QuantServeError


@dataclass
class Paced:
    first_token_seconds: float = 0.0
    fault: str | None = None  # after the warm-up
    log: list = field(default_factory=list)
    running: int = 0
    most_running: int = 0

    async def models(self, request):
        if request.headers.get("Authorization") != "Bearer key":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "paced"}]})

    async def generate(self, request):
        body = await request.json()
        fault = self.fault if self.log else None
        self.log.append((self, body))
        if fault == "status":
            return web.json_response({"error": {"message": "full"}}, status=429)
        reply = web.StreamResponse()
        await reply.prepare(request)

        async def send(**chunk):
            await reply.write(f": keep-alive\n\ndata: {json.dumps(chunk)}\n\n".encode())

        self.running += 1
        self.most_running = max(self.most_running, self.running)
        chat = "messages" in body
        if chat:
            await send(choices=[{"delta": {"role": "assistant", "content": ""}}])
        await asyncio.sleep(self.first_token_seconds)
        for _ in range(body["max_tokens"]):
            await send(choices=[{"delta": {"content": "x"}} if chat else {"text": "x"}])
        self.running -= 1
        if fault == "event":
            await send(error={"message": "rank died"})
        if not fault:
            await send(choices=[{"finish_reason": "length"} | ({"delta": {}} if chat else {"text": ""})])
            await send(choices=[], usage={"prompt_tokens": 77, "completion_tokens": body["max_tokens"]})
            await reply.write(b"data: [DONE]\n\n")
        return reply

    @asynccontextmanager
    async def serve(self):
        app = web.Application()
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", self.generate)
        app.router.add_post("/v1/chat/completions", self.generate)
        async with TestServer(app) as server:
            yield str(server.make_url("/v1/"))


def run(workload, first, second=None, api_key="key"):
    async def main():
        async with first.serve() as one, (second or Paced()).serve() as two:
            servers = [("one", one), ("two", two)][: 2 if second else 1]
            return await measure(servers, workload, Progress(disable=True), model=None, api_key=api_key, timeout=10)

    return asyncio.run(main())


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_only_chunks_with_output_are_timed(api):
    server = Paced(first_token_seconds=0.05)
    [measured] = run(Workload(num_prompts=6, max_concurrency=3, output_len=4, api=api), server)
    assert server.most_running == 3
    assert [len(timing.arrivals) for timing in measured.timings] == [4] * 6
    [result] = summarize([measured])["results"]
    assert (result["model"], result["input_tokens"], result["output_tokens"]) == ("paced", 6 * 77, 24)
    assert result["ttft_p50_ms"] >= 50


def test_two_servers_take_turns():
    log = []
    one, two = Paced(log=log), Paced(log=log)
    run(Workload(num_prompts=1, output_len=1), one, two)
    assert "".join("1" if server is one else "2" for server, _ in log) == "12" + "12" + "21" + "12"
    assert len({tuple(body["prompt"]) for _, body in log}) == len(log)


@pytest.mark.parametrize(("fault", "words"), [("status", "HTTP 429"), ("event", "rank died"), ("cut", "ended before")])
def test_a_failed_request_is_counted_and_not_timed(fault, words):
    summary = summarize(run(Workload(num_prompts=2, output_len=2), Paced(fault=fault)))
    [result] = summary["results"]
    assert (result["completed"], result["failed"], result["output_tokens"], result["ttft_p50_ms"]) == (0, 2, 0, None)
    assert words in next(iter(result["errors"]))


def test_a_wrong_key_is_named():
    with pytest.raises(QuantServeError, match=r"HTTP 401.*--api-key"):
        run(Workload(), Paced(), api_key="other")


def test_figures_and_ratios():
    def measurement(name, scale):
        timing = Timing([scale * seconds for seconds in (0.1, 0.12, 0.14)], scale * 0.2, 10, 5)
        return Measurement(Target(name, "", "m"), [timing, timing], seconds=scale * 0.5)

    summary = summarize([measurement("fast", 1), measurement("[slow]", 2)])
    expected = {"output_tokens_per_second": 20, "ttft_p50_ms": 100, "itl_p99_ms": 20, "tpot_p50_ms": 10}
    assert {key: summary["results"][0][key] for key in expected} == pytest.approx(expected)
    assert summary["ratios"]["output_tokens_per_second"] == pytest.approx(2)
    console = Console(width=120, record=True)
    console.print(as_table(summary))
    text = console.export_text()
    assert "[slow]" in text and "2.00x" in text and "0.50x" in text


def test_a_targets_name_is_neither_markup_nor_a_control_sequence():
    async def main():
        async with Paced().serve() as url:
            with Progress(console=console) as progress:
                servers = [("[/x]\x1b[2J", url)]
                return await measure(servers, Workload(output_len=1), progress, model=None, api_key="key", timeout=10)

    console = Console(width=120, record=True)
    console.print(as_table(summarize(asyncio.run(main()))))
    assert console.export_text().count("[/x]\\x1b[2J") == 2  # beside the bar, and above its column


def test_prompts_share_prefixes_and_arrive_at_the_rate():
    workload = Workload(num_prompts=2000, request_rate=50, input_len=12, prefix_len=8, num_prefixes=3)
    arrivals = draw_round(workload, random.Random(0))
    assert {len(arrival.prompt) for arrival in arrivals} == {12}
    assert len({tuple(arrival.prompt[:8]) for arrival in arrivals}) == 3
    assert arrivals[-1].seconds == pytest.approx(40, rel=0.1)
    assert workload.concurrency == 2000


def test_a_prefix_longer_than_the_prompt_is_refused():
    with pytest.raises(OptionError, match="--input-len"):
        Workload(input_len=4, prefix_len=5)
