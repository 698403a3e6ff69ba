"""Where to cut heads, widths and layers. Shares may be unequal."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

_KERNEL_TILE = 32


def split_evenly(count: int, parts: int) -> list[range]:
    """Consecutive shares that differ by at most one, the larger first."""
    size, larger = divmod(count, parts)
    return consecutive([size + 1] * larger + [size] * (parts - larger))


def consecutive(sizes: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def split_by_size(sizes: Sequence[int], parts: int) -> list[range]:
    """Consecutive shares of at least one item each, the largest of which is as small as it can be."""
    totals = list(accumulate(sizes, initial=0))

    def fill(limit: int) -> list[range]:
        """Each share in turn takes what fits in the limit, and the last takes the rest."""
        stops = [0]
        for later_parts in range(parts - 1, 0, -1):
            start = stops[-1]
            fitting = bisect_right(totals, totals[start] + limit) - 1
            stops.append(min(max(fitting, start + 1), len(sizes) - later_parts))
        return [range(start, stop) for start, stop in pairwise([*stops, len(sizes)])]

    def suffices(limit: int) -> bool:
        # A lone item may exceed the limit, so that a huge one does not excuse uneven shares of the others.
        last = fill(limit)[-1]
        return len(last) == 1 or totals[last.stop] - totals[last.start] <= limit

    return fill(bisect_left(range(totals[-1]), True, key=suffices))


def split_width(width: int, parts: int, group_size: int = 1) -> list[range]:
    """Cut between quantization groups, unless there are fewer groups than parts."""
    units = (math.lcm(group_size, _KERNEL_TILE), group_size, _KERNEL_TILE, 8)
    unit = next((unit for unit in units if width // unit >= parts), 1)
    shares = [scale(share, unit) for share in split_evenly(width // unit, parts)]
    return [*shares[:-1], range(shares[-1].start, width)]


def split_heads(heads: int, shared_heads: int, parts: int) -> list[tuple[range, range]]:
    """Each part's heads, with the shared heads (keys and values, say) that they read.

    When the parts outnumber the shared heads, each of these is copied to several parts, which divide its readers.
    """
    readers = heads // shared_heads
    if parts <= shared_heads:
        return [(scale(share, readers), share) for share in split_evenly(shared_heads, parts)]
    return [
        (range(shared * readers + share.start, shared * readers + share.stop), range(shared, shared + 1))
        for shared, copies in enumerate(split_evenly(parts, shared_heads))
        for share in split_evenly(readers, len(copies))
    ]


def scale(span: range, size: int) -> range:
    """The elements of a span of items that have `size` elements each."""
    return range(span.start * size, span.stop * size)
