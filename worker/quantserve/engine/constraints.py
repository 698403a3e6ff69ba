"""Constraints on which token may come next, and the masks that they give the sampler."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Protocol


class Constraint(Protocol):
    """A grammar's position in one answer."""

    @property
    def is_slow(self) -> bool:
        """Whether a mask may take so long that other requests should not wait for it."""

    def allowed(self) -> bytes:
        """A bit for each token that may come next: token t is bit t % 8 of byte t // 8."""

    def advance(self, token: int) -> None: ...

    def rollback(self, tokens: int) -> None: ...


class ForcedAnswer:
    """Allows only the next token of a given answer."""

    is_slow = False

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self._tokens = tokens
        self._mask_bytes = (vocab_size + 7) // 8
        self._position = 0

    def allowed(self) -> bytes:
        token = self._tokens[min(self._position, len(self._tokens) - 1)]
        return (1 << token).to_bytes(self._mask_bytes, "little")

    def advance(self, token: int) -> None:
        self._position += 1

    def rollback(self, tokens: int) -> None:
        self._position -= tokens


def masks_along(constraint: Constraint, drafts: Sequence[int], stop_token_ids: Set[int]) -> list[bytes]:
    """The next token's mask, and one more for each draft up to the first that is forbidden or ends the answer."""
    masks = [constraint.allowed()]
    for draft in drafts:
        is_allowed = masks[-1][draft // 8] & (1 << draft % 8)
        if not is_allowed or draft in stop_token_ids:
            break
        constraint.advance(draft)
        masks.append(constraint.allowed())
    if len(masks) > 1:
        constraint.rollback(len(masks) - 1)
    return masks
