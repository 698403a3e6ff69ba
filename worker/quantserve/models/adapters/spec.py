"""What an adapter does to its base, from headers alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from quantserve.checkpoint import Checkpoint, TensorInfo


@dataclass(frozen=True, kw_only=True)
class Change:
    """One module becomes `weight + scale * b @ a`, where `weight` is the base's unless it is replaced."""

    a: TensorInfo | None = None  # [rank, inputs]; for an embedding, [rank, vocabulary]
    b: TensorInfo | None = None  # [outputs, rank]
    scale: float = 1.0
    b_bias: TensorInfo | None = None  # scaled as `b` is
    magnitude: TensorInfo | None = None  # DoRA: the length that each row of the sum is given
    weight: TensorInfo | None = None
    bias: TensorInfo | None = None  # replaces the base's

    @property
    def rank(self) -> int:
        return self.a.shape[0] if self.a else 0

    @property
    def elements(self) -> int:
        """About how many a slot needs."""
        if self.weight:
            width = self.weight.shape[-1]
            is_norm = len(self.weight.shape) == 1
            # A norm has a shift beside its gain, and an embedding an identity for `up`.
            return self.weight.numel + (width if is_norm else width * width)
        gain_and_shift = 2 * self.magnitude.numel if self.magnitude else 0
        return sum(tensor.numel for tensor in (self.a, self.b) if tensor) + gain_and_shift


@dataclass(frozen=True, kw_only=True)
class AdapterSpec:
    checkpoint: Checkpoint
    changes: Mapping[str, Change]  # by the key of a target

    @property
    def rank(self) -> int:
        return max((change.rank for change in self.changes.values()), default=0)

    @property
    def elements(self) -> int:
        return sum(change.elements for change in self.changes.values())


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What one rank's slots must provide, so that each can hold any of some adapters."""

    slot_bytes: int = 0
    modules: frozenset[str] = frozenset()  # the keys of those that are changed
    rank: int = 0

    def __or__(self, other: Footprint) -> Footprint:
        return Footprint(
            slot_bytes=max(self.slot_bytes, other.slot_bytes),
            modules=self.modules | other.modules,
            rank=max(self.rank, other.rank),
        )
