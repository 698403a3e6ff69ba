"""A local, indexed copy of one kind of object, kept current by a watch."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from quantserve.kube import API_FAILURES, ApiError, Kind, Kube, Object

log = logging.getLogger(__name__)

_WATCH_SECONDS = 30
_RETRY_SECONDS = 3
_GONE = 410  # the watch's place in history has been compacted away

OnChange = Callable[[Object | None, Object | None], None]  # before and after


class Store:
    def __init__(
        self,
        kube: Kube,
        kind: Kind,
        scopes: Sequence[str | None],
        *,
        query: dict[str, str] | None = None,
        keep: Callable[[Object], Object | None] = lambda body: body,
        tags: Callable[[Object], Iterable[Hashable]] = lambda body: (),
        on_change: OnChange = lambda before, after: None,
    ) -> None:
        """`keep` cuts an object down to what matters, or to None. `tags` are what it can be found by."""
        self._kube = kube
        self._kind = kind
        self._query = query or {}
        self._keep = keep
        self._tags = tags
        self._on_change = on_change
        # As JSON by uid: a fraction of the memory, nothing for the garbage collector to walk, and safe to hand out.
        self._items: dict[str, str] = {}
        self._uids: dict[str | None, set[str]] = {scope: set() for scope in scopes}
        self._index: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._heard_at = dict.fromkeys(scopes, time.monotonic())
        self._listed = {scope: asyncio.Event() for scope in scopes}

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, tag: Hashable) -> bool:
        return tag in self._index

    def find(self, tag: Hashable) -> list[Object]:
        return [json.loads(self._items[uid]) for uid in sorted(self._index.get(tag, ()))]

    @property
    def age(self) -> float:
        """Seconds since it was last known to be current."""
        return time.monotonic() - min(self._heard_at.values())

    async def listed(self) -> None:
        for event in self._listed.values():
            await event.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for scope in self._uids:
                tasks.create_task(self._follow(scope))

    async def _follow(self, scope: str | None) -> None:
        while True:
            try:
                version = await self._list(scope)
                self._listed[scope].set()
                while True:
                    self._heard_at[scope] = time.monotonic()
                    version = await self._watch(scope, version)
            except (*API_FAILURES, ValueError) as error:
                if not (isinstance(error, ApiError) and error.status == _GONE):
                    log.warning("Cannot watch %s, and will try again: %r", self._kind.plural, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _list(self, scope: str | None) -> str:
        missing = set(self._uids[scope])
        async for page in self._kube.pages(self._kind, scope, self._query):
            for body in page["items"]:
                missing.discard(body["metadata"]["uid"])
                self._put(scope, body["metadata"]["uid"], body)
        for uid in missing:
            self._put(scope, uid, None)
        return page["metadata"]["resourceVersion"]

    async def _watch(self, scope: str | None, version: str) -> str:
        async for change, body in self._kube.watch(self._kind, scope, self._query, version, _WATCH_SECONDS):
            version = body["metadata"]["resourceVersion"]
            if change != "BOOKMARK":
                self._put(scope, body["metadata"]["uid"], None if change == "DELETED" else body)
        return version

    def _put(self, scope: str | None, uid: str, body: Object | None) -> None:
        if body is not None:
            body["metadata"].pop("managedFields", None)
            body = self._keep(body)
        text = None if body is None else json.dumps(body, separators=(",", ":"))
        if text == self._items.get(uid):
            return

        before = None
        if uid in self._items:
            before = json.loads(self._items.pop(uid))
            self._uids[scope].discard(uid)
            for tag in set(self._tags(before)):
                self._index[tag].remove(uid)
                if not self._index[tag]:
                    del self._index[tag]
        if body is not None and text is not None:
            self._items[uid] = text
            self._uids[scope].add(uid)
            for tag in self._tags(body):
                self._index[tag].add(uid)
        self._on_change(before, body)
