"""The other gateway pods, which are asked what a key uses there. So a limit holds for all of them together."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from quantserve.gateway.usage import Snapshot, Usage

log = logging.getLogger(__name__)

PATH = "/internal/usage"
ANSWER_SECONDS = 0.5
LOOKUP_SECONDS = 2.0
_LEFT_OUT_SECONDS = 5.0  # after a pod has not answered, so that few requests wait for it
_POD_HEADER = "x-gateway"


class Peers:
    def __init__(self, names: Sequence[str], usage: Usage) -> None:
        """Each of `names` is HOST:PORT. A host may resolve to many pods, this one among them."""
        self.addresses: dict[str, float] = {}  # with the time.monotonic() from which each is asked
        self._names = names
        self._usage = usage
        self._id = secrets.token_hex(8)
        self._own: set[str] = set()

    def route(self) -> Route:
        async def usage(request: Request) -> Response:
            snapshot = self._usage.snapshot(request.query_params.get("key", ""))
            return Response(snapshot.model_dump_json(), headers={_POD_HEADER: self._id}, media_type="application/json")

        return Route(PATH, usage)

    async def follow(self, are_needed: Callable[[], bool]) -> NoReturn:
        timeout = aiohttp.ClientTimeout(total=ANSWER_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as self._http:
            while True:
                if are_needed():
                    await self._look_up()
                await asyncio.sleep(LOOKUP_SECONDS)

    async def ask(self, key_name: str) -> list[Snapshot]:
        """What a pod that does not answer has let in is not counted: no pod's failure may stop the others."""
        now = time.monotonic()
        asked = [address for address, since in self.addresses.items() if since <= now and address not in self._own]
        return await asyncio.gather(*(self._ask(address, key_name) for address in asked))

    async def _ask(self, address: str, key_name: str) -> Snapshot:
        try:
            async with self._http.get(f"http://{address}{PATH}", params={"key": key_name}) as reply:
                if reply.headers.get(_POD_HEADER) != self._id:
                    return Snapshot.model_validate_json(await reply.read())
                self._own.add(address)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            if self.addresses.get(address, 0) <= time.monotonic():
                log.warning("Limits do not count the gateway at %s for now: %s", address, str(error) or "no answer")
            self.addresses[address] = time.monotonic() + _LEFT_OUT_SECONDS
        return Snapshot()

    async def _look_up(self) -> None:
        addresses = []
        for name in self._names:
            host, _, port = name.rpartition(":")
            try:
                found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except OSError as error:
                log.warning("Cannot find the other gateways at %s: %s", name, error)
                return
            # A pod with an address of each family must not count twice.
            hosts = [str(address[0]) for family, *_, address in found if family == found[0][0]]
            addresses += [f"[{each}]:{port}" if ":" in each else f"{each}:{port}" for each in hosts]
        self.addresses = {address: self.addresses.get(address, 0) for address in addresses}
