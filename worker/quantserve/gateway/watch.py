"""A local copy of a Kubernetes collection, kept current through API restarts and watches that fall silent."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import aiohttp

from quantserve.kube import API_FAILURES, Kube, Object

log = logging.getLogger(__name__)

WATCHES_PER_LIST = 10  # listing again now and then mends whatever a watch missed without saying so
LONGEST_BACKOFF_SECONDS = 5.0
LARGEST_OBJECT_BYTES = 4 << 20

T = TypeVar("T")


class Mirror(Generic[T]):
    """Holds `extract(object)` for each object. While the API is away it keeps what it last knew."""

    def __init__(
        self,
        api: Kube,
        path: str,
        query: dict[str, str],
        extract: Callable[[Object], T],
        watch_seconds: int,
    ) -> None:
        self.items: dict[str, T] = {}  # by uid
        self.synced = False
        self.heard_at = time.monotonic()
        self._api = api
        self._path = path
        self._query = query
        self._extract = extract
        self._watch_seconds = watch_seconds

    async def run(self, on_change: Callable[[], None]) -> NoReturn:
        backoff = 0.25
        while True:
            try:
                version = await self._list(on_change)
                for _ in range(WATCHES_PER_LIST):
                    version = await self._watch(version, on_change)
                    backoff = 0.25
            except (*API_FAILURES, OSError, ValueError) as error:
                log.warning("Cannot watch %s, and will try again: %s", self._path, str(error) or "no answer")
                backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
            await asyncio.sleep(backoff)

    async def _list(self, on_change: Callable[[], None]) -> str:
        found = await self._api.call("GET", self._path, params=self._query)
        self.items = {item["metadata"]["uid"]: self._extract(item) for item in found["items"]}
        self.synced = True
        self.heard_at = time.monotonic()
        on_change()
        return found["metadata"]["resourceVersion"]

    async def _watch(self, version: str, on_change: Callable[[], None]) -> str:
        query = self._query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(self._watch_seconds),
        }
        # The server ends a live watch on time, so one that runs over is dead.
        timeout = aiohttp.ClientTimeout(total=1.25 * self._watch_seconds, connect=5)
        options: dict[str, Any] = {"params": query, "timeout": timeout, "read_bufsize": LARGEST_OBJECT_BYTES}
        async with self._api.open("GET", self._path, **options) as reply:
            async for line in reply.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ValueError(event["object"].get("message"))
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK" and self._apply(event["type"], event["object"]):
                    on_change()
        self.heard_at = time.monotonic()
        return version

    def _apply(self, kind: str, item: Object) -> bool:
        uid = item["metadata"]["uid"]
        before = self.items.pop(uid, None)
        if kind != "DELETED":
            self.items[uid] = self._extract(item)
        return self.items.get(uid) != before
