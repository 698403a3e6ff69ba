"""Divide a text between calibration and the comparison that follows it."""

from __future__ import annotations

from quantserve.quality.passages import Passage, Passages

_HELD_OUT_TOKENS = 4096
_LEAST_PASSAGES = 4
_HELD_OUT_SHARE = 8  # at most one passage in so many, once there are so many


def split_passages(passages: Passages, calibration_tokens: int) -> tuple[list[Passage], list[Passage]]:
    """Each part is spread over the whole text. Nothing is held out of a very short one."""
    count = len(passages)
    length = passages.tokens / count
    held_out: set[int] = set()
    if count >= _LEAST_PASSAGES:
        wanted = min(round(_HELD_OUT_TOKENS / length), count // _HELD_OUT_SHARE)
        held_out = _spread(list(range(count)), wanted)
    others = [index for index in range(count) if index not in held_out]
    chosen = _spread(others, round(calibration_tokens / length))
    calibration = [passage for index, passage in enumerate(passages) if index in chosen]
    seen = {tuple(passage.ids) for passage in calibration}  # a text may repeat itself
    unseen = [passage for index, passage in enumerate(passages) if index in held_out and tuple(passage.ids) not in seen]
    return calibration, unseen


def _spread(indices: list[int], count: int) -> set[int]:
    count = min(max(count, 1), len(indices))
    return {indices[(2 * place + 1) * len(indices) // (2 * count)] for place in range(count)}
