"""Read and decode the next pieces of weights on other threads, while the loader packs the last."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from quantserve.models.describe.tensors import Matrix
from quantserve_kernels.weight import Weight

_MOST_THREADS = 4  # each holds a piece and its copies, and more would wait for the interpreter lock


@dataclass(frozen=True)
class Readers:
    executor: Executor
    count: int


@contextmanager
def reading_threads() -> Iterator[Readers | None]:
    """They share out torch's threads, which gain less on one small piece than on a piece each. None on one core."""
    threads = torch.get_num_threads()
    count = min(threads, _MOST_THREADS)
    if count == 1:
        yield None
        return
    executor = ThreadPoolExecutor(count, "read-weights")
    torch.set_num_threads(threads // count)
    try:
        yield Readers(executor, count)
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


class ReadAhead:
    """`expected` is a guess at the order of reading. A wrong guess costs only time."""

    def __init__(self, readers: Readers | None, expected: Iterable[Matrix]) -> None:
        self._readers = readers
        self._expected = list({_name(piece): piece for piece in expected}.values()) if readers else []
        self._places = {_name(piece): place for place, piece in enumerate(self._expected)}
        self._begun: dict[int, Future[Weight]] = {}  # by place
        self._taken: set[int] = set()

    def read(self, piece: Matrix) -> Weight:
        place = self._places.get(_name(piece))
        if place is None or self._readers is None:
            return _load(piece)
        reach = self._readers.count
        for distant in [other for other in self._begun if abs(other - place) > reach]:
            self._begun.pop(distant).cancel()
        self._taken.discard(place)
        for near in range(place, min(place + reach + 1, len(self._expected))):
            if near not in self._begun and near not in self._taken:
                self._begun[near] = self._readers.executor.submit(_load, self._expected[near])
        self._taken.add(place)
        return self._begun.pop(place).result()


def _name(piece: Matrix) -> tuple[int, range, range]:
    """`_expected` keeps its stored weights alive, so no other can have one's id."""
    return id(piece.stored), piece.rows, piece.columns


def _load(piece: Matrix) -> Weight:
    return piece.stored.load(piece.rows, piece.columns)
