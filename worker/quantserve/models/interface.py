"""One rank's share of a model, as the runner drives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve_kernels.ops import Batch

Observer = Callable[[int, Tensor], None]
"""Told each layer's index and the residual after it."""


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    token_ids: Tensor  # int32 [T]
    positions: Tensor  # int32 [T]; [axes, T] in a step that holds image tokens
    batches: Mapping[CacheKind, Batch]  # for each kind of cache, where the step's tokens sit in it
    live: Tensor | None = None  # int32 [T]: 0 in the rows that pad a recorded step
    image_rows: Tensor | None = None  # int64 [I]: the rows whose embeddings are replaced
    image_embeddings: Tensor | None = None  # [I, hidden], and beside that the features for each of the deep layers
    ahead: Tensor | None = None  # int32 [T]: for an image's token, how many of that image's follow it; otherwise 0
    adapter_slots: Tensor | None = None  # int32 [T], -1 for the base; None if every row is the base's
    token_types: Tensor | None = None  # int32 [T]: 1 in the second text of a pair; None if all are 0


class PooledRows(NamedTuple):
    """The rows of a step that make one prompt's vector."""

    start: int
    end: int
    first_position: int  # of `start`, in its prompt


class ImageSpan(NamedTuple):
    """Where an image's tokens stand in a prompt."""

    start: int
    length: int
    grid: tuple[int, int]


class Stage(Protocol):
    """Consecutive layers with their caches: a pipeline stage of a model, or an MTP head."""

    input_width: int  # of the `hidden` that `forward` takes
    cache_kinds: Sequence[CacheKind]

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> Any:
        """`sizes` counts pages, or state slots for the recurrent kind."""

    def forward(
        self, inputs: ModelInputs, cache: Any, hidden: Tensor | None = None, observe: Observer | None = None
    ) -> Tensor:
        """Later stages take what the stage before returned. The last applies the final norm, and gives [T, hidden]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Last stage only: float32 [rows, vocabulary], whole on each of its ranks."""


class Model(Stage, Protocol):
    fallbacks: int  # weights that the backend declined, and that run on the reference
    mtp: Stage | None  # on the last stage, when asked for; its `forward` takes the target's output as `hidden`

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None, *, top: int = 0) -> Tensor:
        """With `top`, all but so many of each row's largest may be too low."""

    def positions(self, images: Sequence[ImageSpan], count: int) -> np.ndarray:
        """On any stage: [axes, count] positions of a prompt's first tokens.

        All axes agree on a token of text, and text after the last image counts up by one.
        """

    def position_offset(self, length: int) -> int:
        """What is added to every position of a sequence that has so many tokens. See `ModelSpec.short_context`."""

    def encode_image(self, pixels: np.ndarray) -> Tensor:
        """First stage only, on all of its ranks at once: the image's rows of `ModelInputs.image_embeddings`."""
