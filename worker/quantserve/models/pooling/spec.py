"""Describe how a prompt's hidden states become one vector, or one score."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.models.describe.tensors import Matrix

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")  # by sentence-transformers' names


@dataclass(frozen=True, kw_only=True)
class PoolerSpec:
    """`score(tanh(dense(pooled))) - against(pooled)`, less the parts that it lacks. Tensor ranks hold it whole."""

    modes: tuple[str, ...]  # their results stand side by side
    dense: Matrix | None = None
    score: Matrix | None = None  # one row
    against: Matrix | None = None  # the head's row for "no", where `score` is that for "yes"

    def __post_init__(self) -> None:
        if not self.modes or not set(self.modes) <= set(MODES):
            raise ValueError(f"There is no pooling by {self.modes}.")
        if self.against and (self.dense or not self.score):
            raise ValueError("A score to subtract needs another of the same input.")

    @property
    def reads_every_row(self) -> bool:
        return self.modes != ("lasttoken",)
