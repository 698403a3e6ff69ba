"""One rank's share of a model, as the engine drives it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from quantserve_kernels.ops import Batch


@dataclass(frozen=True)
class ModelInputs:
    token_ids: Tensor  # int32 [T]
    positions: Tensor  # int32 [T] for RoPE; [3, T] (time, height, width) in a step that holds image tokens
    batch: Batch
    image_rows: Tensor | None = None  # int64 [I]: the rows whose embeddings are replaced
    image_embeddings: Tensor | None = None  # [I, hidden]


class Model(Protocol):
    hidden_size: int
    fallbacks: int  # weights that the backend declined, and that run on the reference
    mtp: Model | None  # on the last stage, when asked for; its `forward` takes the target's output as `hidden`

    def new_cache(self, blocks: int, block_size: int, state_slots: int) -> Any:
        """KV pages and recurrent state for this rank's layers."""

    def forward(
        self,
        inputs: ModelInputs,
        cache: Any,
        hidden: Tensor | None = None,
        observe: Callable[[int, Tensor], None] | None = None,  # told each layer's index and the stream after it
    ) -> Tensor:
        """[T, hidden]. Later stages take what the stage before returned; the last applies the final norm."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Last stage only: float32 [rows, vocabulary], whole on each of its ranks."""

    def encode_image(self, patches: Any, grid: tuple[int, int]) -> Tensor:
        """First stage only, on all of its ranks at once: [grid[0] * grid[1], hidden]."""
