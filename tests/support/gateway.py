"""A gateway in this process, whose models the test lists by hand."""

import asyncio
import functools
import queue
import ssl
import threading
from contextlib import asynccontextmanager, contextmanager

import httpx
from grpc import aio
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from quantserve.api.options import ServerOptions
from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.service import Gateway
from quantserve_proto.inference_pb2_grpc import InferenceStub

NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client would read the CA bundle


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def chat_model(*endpoints, **more):
    names = ("chat", *more.get("adapters", ()))
    return Listing("chat", "team", names=names, local_names=names, endpoints=endpoints, **more)


class ListedGateway:
    """Both the gateway's Discovery and its clients."""

    def __init__(self, listings, options):
        self.publish = None
        self.stop = asyncio.Event()
        self._listings = listings
        self.gateway = Gateway(self, ServerOptions(port=0, grpc_port=0), options)

    async def run(self, publish):
        self.publish = publish
        if self._listings is not None:
            publish(self._listings)

    def age(self):
        return 0.0

    def metric(self, name, **labels):
        return self.gateway.server.registry.get_sample_value(
            f"quantserve_gateway_{name}", {"model": "chat@team"} | labels
        )

    async def demand(self):
        return (await self.http.get(f"http://127.0.0.1:{self.gateway.server.internal_port}/internal/demand")).json()

    async def list(self, *endpoints, **more):
        self.publish([chat_model(*endpoints, **more)])
        await until(lambda: self.metric("replicas") == len(endpoints))


@asynccontextmanager
async def gateway_for(*listings, synced=True, **options):
    """A gateway that drains waits a second for its clients' next requests, so this one drains only if told to."""
    options = GatewayOptions(**{"internal_port": 0, "drain_delay_seconds": 0, "drain_seconds": 0} | options)
    front = ListedGateway(listings if synced else None, options)
    front.running = asyncio.create_task(front.gateway.run(front.stop))
    await until(lambda: front.publish or front.running.done())
    server = front.gateway.server
    url = f"http://127.0.0.1:{server.http_port}"
    try:
        async with (
            httpx.AsyncClient(base_url=url, timeout=60, verify=NO_TLS) as front.http,
            AsyncOpenAI(
                base_url=f"{url}/v1",
                api_key="key",
                max_retries=0,
                timeout=60,
                http_client=DefaultAsyncHttpxClient(verify=NO_TLS),
            ) as front.openai,
            aio.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel,
        ):
            front.grpc = InferenceStub(channel)
            await until(lambda: all(front.metric("replicas", model=m.id) == len(m.endpoints) for m in listings))
            yield front
    finally:
        front.stop.set()
        await front.running


@contextmanager
def gateway_thread(*listings, **options):
    """For clients that block."""
    started, stop = queue.SimpleQueue(), threading.Event()

    async def run():
        async with gateway_for(*listings, **options) as front:
            front.url = str(front.http.base_url).rstrip("/")
            front.target = f"127.0.0.1:{front.gateway.server.grpc_port}"
            started.put(front)
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        yield started.get(timeout=60)
    finally:
        stop.set()
        thread.join()


def listing_of(*servers):
    """Scripted servers, as the replicas of a model that has their own name."""
    endpoints = tuple(Endpoint(server.target, server.target, "key") for server in servers)
    return Listing("chat", "team", names=("tiny",), endpoints=endpoints)
