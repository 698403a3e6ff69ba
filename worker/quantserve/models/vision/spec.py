"""What every vision tower has in common: pixels in, one embedding for each of an image's tokens out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from quantserve.models.vision.images import ImageSpec

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

    from quantserve.models.interface import ImageSpan
    from quantserve.models.run.loader import Loader

    Tower = Callable[[ndarray], Tensor]
    """From what `ImageSpec.resize` returned to [tokens, the text's hidden size * (1 + deep layers)].

    It runs once for each image and is never recorded, so it may use any torch function.
    """


@dataclass(frozen=True, kw_only=True)
class VisionSpec(ABC):
    images: ImageSpec
    is_split: bool = False  # otherwise each rank has all of it

    @property
    def deep_layers(self) -> int:
        """After so many of the first layers, further features are added to an image's rows."""
        return 0

    def positions(self, images: Sequence[ImageSpan], count: int) -> ndarray:
        """As `Model.positions`. Unless a tower has its own, an image's tokens are counted like text."""
        import numpy as np

        return np.arange(count)[None]

    def shard(self, rank: int, ranks: int) -> Self:
        if self.is_split:
            raise ValueError("This vision tower is sharded already.")
        if ranks > self.most_ranks:
            return self
        return replace(self.split(rank, ranks), is_split=True)

    @property
    @abstractmethod
    def most_ranks(self) -> int:
        """How many tensor ranks can share it. Any more get a copy each."""

    @abstractmethod
    def split(self, rank: int, ranks: int) -> Self:
        """One rank's share of the weights."""

    @abstractmethod
    def build(self, loader: Loader) -> Tower:
        """Load its weights. Only this method may import torch."""
