"""Who holds each served name.

A ConfigMap records each name's holder. The entry outlives the holder, so that the name can pass to another model of
the same namespace, but to another namespace only when an admin removes the entry.

A name passes in three steps, so that some model lists it throughout: the heir, once ready, enters itself in the
record; it lists the name in its status; the old holder stops listing it.

An adapter's name is claimed and recorded like any other, but listed apart, so that no gateway takes it for the base's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from quantserve.kube import Object
from quantserve_operator.model import Key, Model

# The edit that drops a name may be applied a moment before the one that claims it.
_HEIR_WAIT = timedelta(seconds=30)
_MOST_GIVEN_UP = 16


@dataclass(frozen=True, kw_only=True)
class Claimant:
    key: Key
    created: str
    claimed: tuple[str, ...]  # by its spec
    listed: tuple[str, ...] = ()  # in its status, which is what the gateway routes by
    given_up: tuple[str, ...] = ()
    ready: bool = False

    @classmethod
    def of(cls, model: Object) -> Claimant:
        metadata, status = model["metadata"], model.get("status", {})
        adapters = [adapter["name"] for adapter in model["spec"].get("adapters", [])]
        return cls(
            key=Key.of(model),
            created=metadata["creationTimestamp"],
            claimed=(*(model["spec"].get("servedNames") or [metadata["name"]]), *adapters),
            listed=(*status.get("servedNames", []), *status.get("adapterNames", [])),
            given_up=tuple(status.get("givenUpNames", [])),
            ready=any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", [])),
        )

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.claimed + self.listed))


@dataclass(frozen=True, kw_only=True)
class Name:
    name: str
    recorded: Key | None
    claimants: Sequence[Claimant]  # the model itself, and at least those of the recorded holder's namespace


@dataclass(kw_only=True)
class Settlement:
    held: list[str] = field(default_factory=list)
    won: list[Name] = field(default_factory=list)  # to be recorded, and held from the next pass
    refused: list[str] = field(default_factory=list)  # a sentence for each
    held_by_adapters: list[str] = field(default_factory=list)
    refused_to_adapters: list[str] = field(default_factory=list)
    given_up: list[str] = field(default_factory=list)
    dropped_at: datetime | None = None


def rightful_holder(name: Name) -> Claimant | None:
    """None if no model that may have the name claims it."""
    claiming = [claimant for claimant in name.claimants if name.name in claimant.claimed]
    claiming.sort(key=lambda claimant: (claimant.created, claimant.key))
    if name.recorded is None:  # if the record was lost, nobody is ousted
        return min(claiming, key=lambda claimant: name.name not in claimant.listed, default=None)

    heirs = [claimant for claimant in claiming if claimant.key.namespace == name.recorded.namespace]
    if not heirs:
        return None
    if any(heir.key == name.recorded for heir in heirs):  # only a revert takes a name from a holder that claims it
        return next(heir for heir in heirs if heir.key == name.recorded or (heir.ready and name.name in heir.given_up))
    ready = [heir for heir in heirs if heir.ready]
    serving = [claimant for claimant in name.claimants if claimant.key == name.recorded and claimant.ready]
    return (ready + serving + heirs)[0]


def settle(model: Model, names: Sequence[Name], now: datetime) -> Settlement:
    result = Settlement(given_up=list(model.status.given_up_names or []))
    adapters = {adapter.name for adapter in model.spec.adapters}
    for name in names:
        own = next(claimant for claimant in name.claimants if claimant.key == model.key)
        holder = rightful_holder(name)
        if holder is own and name.recorded != model.key:
            result.won.append(name)
        if name.name not in own.claimed and name.name not in result.given_up:
            result.given_up = [*result.given_up, name.name][-_MOST_GIVEN_UP:]
        elif name.name in own.claimed and name.name in result.given_up and name.recorded == model.key:
            result.given_up.remove(name.name)

        if holder is own:
            holds = name.recorded == model.key or name.name in own.listed
        elif name.name not in own.listed:
            holds = False
        elif name.name not in own.claimed and name.name in (model.status.adapter_names or []):
            holds = False  # the adapter is gone, and nothing may answer in its place
        elif holder is not None:
            taken_over = holder.key == name.recorded and name.name in holder.listed
            holds = holder.key.namespace == model.key.namespace and not taken_over
        else:
            dropped_at = model.status.names_dropped_at or now
            holds = name.recorded == model.key and now - dropped_at < _HEIR_WAIT
            if holds:
                result.dropped_at = dropped_at

        if holds:
            (result.held_by_adapters if name.name in adapters else result.held).append(name.name)
        elif holder is not own and name.name in own.claimed:
            owner = holder.key if holder else name.recorded
            taken = f"The name {name.name} belongs to {owner}"
            if name.name not in adapters:
                result.refused.append(f"{taken}; clients can ask for {model.key}.")
            elif owner and owner.namespace == model.key.namespace:
                result.refused_to_adapters.append(f"{taken}; give the adapter another.")
            else:
                result.refused_to_adapters.append(f"{taken}; clients can ask for {name.name}@{model.key.namespace}.")
    return result
