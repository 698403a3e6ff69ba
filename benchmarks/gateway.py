"""What the gateway costs: the time it adds to the first token, and the tokens that one core relays.

    python benchmarks/gateway.py

The replica is the real HTTP and gRPC server over an engine that takes no time, so only the serving path is measured.
The gateway has one core to itself. Each token is an event of its own, which is the dearest case.
"""

import asyncio
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from rich.progress import Progress

from quantserve.api.backend import Caller, Events
from quantserve.api.options import ServerOptions
from quantserve.api.server import Server
from quantserve.bench.report import summarize
from quantserve.bench.run import measure
from quantserve.bench.serving import HOST, free_ports, is_healthy
from quantserve.bench.workload import Workload
from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.service import Gateway
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest

STEP_SECONDS = 0.02
FIRST_TOKEN = Workload(api="chat", num_prompts=200, output_len=1)
RELAYING = Workload(api="chat", num_prompts=256, max_concurrency=128, output_len=256)


class InstantModel:
    async def generate(self, request: pb.GenerateRequest, caller: Caller) -> Events:
        yield pb.GenerateEvent(start=pb.Start(id="id", resume_state=bytes(400)))
        for left in reversed(range(request.max_tokens)):
            yield pb.GenerateEvent(
                delta=pb.Delta(text=" word", token_ids=[999], finish_reason="" if left else "length")
            )
            if left:
                await asyncio.sleep(
                    STEP_SECONDS - time.monotonic() % STEP_SECONDS
                )  # all streams in step, as a batch is
        yield pb.GenerateEvent(usage=pb.Usage(completion_tokens=request.max_tokens))

    def relay(self, request: RelayRequest, caller: Caller) -> Events:
        return self.generate(request.request, caller)

    async def list_models(self, caller: Caller) -> list[pb.Model]:
        return [pb.Model(name="instant")]


class OneReplica:
    def __init__(self, port: int) -> None:
        self._listing = Listing("instant", "default", names=("instant",), endpoints=(Endpoint("0", f"{HOST}:{port}"),))

    async def run(self, publish: Callable[[Sequence[Listing]], None]) -> None:
        publish([self._listing])

    def age(self) -> float:
        return 0


async def run_replica(port: int, grpc_port: int) -> None:
    async with Server(ServerOptions(port=port, grpc_port=grpc_port)) as server:
        server.serve(InstantModel())  # type: ignore[arg-type]
        await asyncio.Event().wait()


async def run_gateway(port: int, internal_port: int, replica_port: int, grpc_port: int = 0) -> None:
    options = ServerOptions(port=port, grpc_port=grpc_port), GatewayOptions(internal_port=internal_port)
    await Gateway(OneReplica(replica_port), *options).run(asyncio.Event())


def start(cores: Sequence[int], program: Callable[..., Coroutine[Any, Any, None]], port: int, *more: int) -> None:
    os.sched_setaffinity(0, cores)  # for the child to inherit
    process = multiprocessing.Process(target=lambda: uvloop.run(program(port, *more)), daemon=True)
    process.start()
    while not is_healthy(port):
        assert process.is_alive()
        time.sleep(0.1)


def load(workload: Workload, *ports: int) -> list[dict[str, Any]]:
    servers = [(str(port), f"http://{HOST}:{port}") for port in ports]
    measured = uvloop.run(measure(servers, workload, Progress(disable=True), model=None, api_key=None, timeout=60))
    results = summarize(measured)["results"]
    assert not any(result["failed"] for result in results), results
    return results


def cpu_seconds(port: int) -> float:
    families = text_string_to_metric_families(httpx.get(f"http://{HOST}:{port}/metrics").text)
    return next(family.samples[0].value for family in families if family.name == "process_cpu_seconds")


def main() -> None:
    replica, replica_grpc, gateway, internal = free_ports(4)
    own_core, *others = os.sched_getaffinity(0)
    start(others, run_replica, replica, replica_grpc)
    start([own_core], run_gateway, gateway, internal, replica_grpc)
    os.sched_setaffinity(0, others)

    through, direct = load(FIRST_TOKEN, gateway, replica)
    before = cpu_seconds(internal)
    [relayed] = load(RELAYING, gateway)
    spent = cpu_seconds(internal) - before
    figures = {
        "first_token_direct_ms": direct["ttft_p50_ms"],
        "first_token_added_ms": through["ttft_p50_ms"] - direct["ttft_p50_ms"],
        "tokens_per_second": relayed["output_tokens_per_second"],
        "tokens_per_core_second": relayed["output_tokens"] / spent,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    main()
