"""What an encoder adds to its tokens' embeddings."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.models.describe.tensors import LayerNorm, Matrix


@dataclass(frozen=True, kw_only=True)
class LearnedPositionsSpec:
    """`norm(embedding + positions[position] + token_types[type])`. Every tensor rank holds it whole."""

    positions: Matrix
    token_types: Matrix
    norm: LayerNorm
    padding_id: int | None = None  # RoBERTa's: that token has this position, and the others count on from it
