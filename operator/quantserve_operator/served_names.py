"""Who holds each served name.

A ConfigMap maps a name to its holder. The entry outlives the holder, so that the name can pass to another model of
the same namespace, but to another namespace only when an admin removes the entry.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass

from quantserve.kube import Kube, Object
from quantserve_operator.kinds import CONFIG_MAPS
from quantserve_operator.model import Key
from quantserve_operator.settings import Settings


@dataclass(frozen=True)
class Claimant:
    created: str
    names: list[str]

    @classmethod
    def of(cls, model: Object) -> Claimant:
        metadata = model["metadata"]
        return cls(metadata["creationTimestamp"], model["spec"].get("servedNames") or [metadata["name"]])


def rightful_holder(name: str, recorded: Key | None, claimants: Mapping[Key, Claimant]) -> Key | None:
    if recorded is not None and recorded in claimants and name in claimants[recorded].names:
        return recorded
    heirs = [
        (claimant.created, key)
        for key, claimant in claimants.items()
        if name in claimant.names and (recorded is None or key.namespace == recorded.namespace)
    ]
    return min(heirs)[1] if heirs else recorded


class ServedNames:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._ledger = Key(settings.namespace, settings.names_config_map)
        self._lock = asyncio.Lock()
        self.claimants: dict[Key, Claimant] = {}

    async def settle(self, model: Object) -> tuple[list[str], list[str]]:
        """The names that the model holds, and a sentence for each that it does not."""
        key, held, refused = Key.of(model), [], []
        claimant = self.claimants[key] = Claimant.of(model)
        async with self._lock:
            entries = (await self._kube.call("GET", CONFIG_MAPS.path(*self._ledger))).get("data", {})
            for name in claimant.names:
                entry = _entry(name)
                recorded = Key(*entries[entry].partition("/")[::2]) if entry in entries else None
                holder = rightful_holder(name, recorded, self.claimants) or key
                if holder != recorded:
                    await self._kube.patch(CONFIG_MAPS, *self._ledger, {"data": {entry: "/".join(holder)}})
                if holder == key:
                    held.append(name)
                else:
                    refused.append(f"The name {name} belongs to {holder}; clients can ask for {key}.")
        return held, refused


def _entry(name: str) -> str:
    """A ConfigMap's keys allow few characters, and no two names may share one."""
    return re.sub(r"[_/:]|(?<=\.)\.", lambda match: f"_{ord(match[0]):x}", name)
