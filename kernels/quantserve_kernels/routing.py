"""How a router turns its logits into a choice of experts. No torch, so that a model's description can hold it."""

from dataclasses import dataclass
from enum import IntEnum


class Scoring(IntEnum):
    """Numbered as in cpu/csrc/kernels/routing.h."""

    SOFTMAX = 0
    SIGMOID = 1


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Experts are ranked by their score plus a bias, and weighted by their score alone. The lower index wins a tie."""

    scoring: Scoring
    top_k: int
    normalize: bool  # whether the chosen scores are divided by their sum
    scale: float = 1.0  # multiplies the weights, last of all
    groups: int = 1  # of consecutive experts; a group is ranked by the sum of its best two
    top_groups: int = 1  # only experts of so many groups can be chosen
