"""The multi-token-prediction head."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.mtp import MtpSpec
from quantserve.models.interface import ModelInputs, Observer
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm
from quantserve.models.run.stack import Stack


class MtpHead:
    """Given the target's output at position t and the token at t + 1, it predicts the token at t + 2."""

    def __init__(
        self, spec: MtpSpec, loader: Loader, embed: Callable[[Tensor], Tensor], logits: Callable[[Tensor], Tensor]
    ) -> None:
        """`embed` and `logits` are the target's own."""
        self.ops = loader.ops
        self.input_width = len(spec.join.rows)
        self._embed = embed
        self._logits = logits
        self.embedding_norm = RmsNorm(spec.embedding_norm, loader)
        self.hidden_norm = RmsNorm(spec.hidden_norm, loader)
        self.join = loader.linear(spec.join)
        self.stack = Stack([spec.layer], spec.norm, loader)
        self.cache_kinds = self.stack.cache_kinds

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> list[Any]:
        return self.stack.new_cache(sizes)

    def forward(
        self, inputs: ModelInputs, cache: list[Any], hidden: Tensor | None = None, observe: Observer | None = None
    ) -> Tensor:
        assert hidden is not None, "an MTP head takes the target's output"
        both = self.ops.empty(len(hidden), 2 * self.input_width)
        self.embedding_norm(self._embed(inputs.token_ids), out=both[:, : self.input_width])
        self.hidden_norm(hidden, out=both[:, self.input_width :])
        return self.stack(self.join(both), inputs, cache, observe)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)
