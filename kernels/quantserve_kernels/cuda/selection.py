"""Choose a method for each weight shape and number of rows, by checking and timing them on the device."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch

from quantserve_kernels.cuda.choices import Choice, read_choices, write_choices
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.methods import Method, Methods
from quantserve_kernels.cuda.packing import PackedWeight, kernel_input
from quantserve_kernels.cuda.timing import BEYOND_CACHE, seconds_each
from quantserve_kernels.cuda.truth import KnownProduct, Truth, why_wrong
from quantserve_kernels.ops import Unusable
from quantserve_kernels.weight import QuantWeight

log = logging.getLogger(__name__)

BUCKETS = tuple(2**power for power in range(13))  # of rows; the last also stands for anything larger
_BUDGET_SECONDS = 55  # a method's compilation may overrun it, by a second or two
_MOST_RESULTS = 2**27  # an output head is never asked for thousands of rows
_NOTABLE = 1.1  # a smaller ratio between two times is not worth a warning, or a loss of precision

Timer = Callable[[torch.device, Sequence[Callable[[], object]]], float]


@dataclass
class _Shape:
    """The weights that share a signature."""

    first: PackedWeight
    truth: Truth  # of the first
    members: list[weakref.ref[PackedWeight]] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)


class Selector:
    def __init__(self, gpu: Gpu, methods: Methods, timer: Timer = seconds_each) -> None:
        self._gpu, self._methods, self._timer = gpu, methods, timer
        self._shapes: dict[str, _Shape] = {}
        self._chosen: dict[tuple[str, int], Method] = {}

    def add(self, weight: QuantWeight, packed: PackedWeight) -> None:
        if packed.signature not in self._shapes:
            self._shapes[packed.signature] = _Shape(packed, Truth.of(weight))
        self._shapes[packed.signature].members.append(weakref.ref(packed))

    def method(self, weight: PackedWeight, rows: int) -> Method:
        """The measured choice; failing that, the best guess that has not been seen to fail."""
        bucket = min(power_of_two_above(rows), BUCKETS[-1])
        key = weight.signature, bucket
        if key not in self._chosen:
            self._chosen[key] = self._candidates(self._shapes[weight.signature], bucket)[0]
        return self._chosen[key]

    def measure(self, largest_step: int, path: Path, budget_seconds: float = _BUDGET_SECONDS) -> None:
        """Small buckets come first, so that decoding is measured even if time runs out."""
        deadline, known, choices = time.monotonic() + budget_seconds, read_choices(path), {}
        self._chosen.clear()
        jobs = [
            (signature, rows)
            for below, rows in zip((0, *BUCKETS), BUCKETS, strict=False)
            for signature, shape in self._shapes.items()
            if below < largest_step and rows * shape.first.shape[0] <= _MOST_RESULTS
        ]
        self._fall_back(jobs)  # checking comes before timing, which may run out of time
        for signature, rows in jobs:
            key = _key(signature, rows)
            found = self._choose(self._shapes[signature], rows, known.get(key), deadline)
            if found is None:
                log.warning("Out of time for measuring kernels: from %d rows, the choice is a guess.", rows)
                break
            self._chosen[signature, rows], choices[key] = found
            log.debug("%s: %s", key, choices[key])
        self._fall_back(jobs)  # a winner may since have failed with more rows
        for job in jobs:
            if choice := choices.get(_key(*job)):
                choices[_key(*job)] = replace(choice, method=self._chosen[job].name)
        if not choices.items() <= known.items():
            write_choices(path, choices)
        slow = sorted((choice.slowdown, key) for key, choice in choices.items() if choice.slowdown > _NOTABLE)
        if slow:
            log.warning(
                "%d of %d measured products are slower than unquantized ones; the worst is %s, by %.2f times.",
                len(slow), len(choices), slow[-1][1], slow[-1][0],
            )  # fmt: skip

    def _fall_back(self, jobs: Sequence[tuple[str, int]]) -> None:
        """Give the best guess that passes its check to each job with no method, or with a dropped one."""

        def lacks_method(job: tuple[str, int]) -> bool:
            return job not in self._chosen or self._chosen[job].name in self._shapes[job[0]].dropped

        while lacking := list(filter(lacks_method, jobs)):
            for signature, rows in lacking:
                shape = self._shapes[signature]
                guess = self._candidates(shape, rows)[0]
                if self._works(guess, shape, _Trial(self._gpu, shape, rows)):
                    self._chosen[signature, rows] = guess

    def _candidates(self, shape: _Shape, rows: int) -> list[Method]:
        left = [method for method in self._methods.candidates(shape.first, rows) if method.name not in shape.dropped]
        if not left:
            raise Unusable(
                f"No kernel multiplies {rows} rows by a {shape.first.signature} weight correctly on "
                f"{self._gpu.name}; the log says how each failed. Use --kernels reference, and report this."
            )
        return left

    def _choose(self, shape: _Shape, rows: int, known: Choice | None, deadline: float) -> tuple[Method, Choice] | None:
        """None if time ran out."""
        if time.monotonic() > deadline:
            return None
        trial, candidates = _Trial(self._gpu, shape, rows), self._candidates(shape, rows)
        for method in candidates:  # a remembered choice is still checked, which also compiles it
            if known and method.name == known.method and self._works(method, shape, trial):
                return method, known
        times = {}
        for method in self._candidates(shape, rows):
            if time.monotonic() > deadline:
                return None
            if self._works(method, shape, trial):
                times[method.name] = self._timer(self._gpu.device, trial.calls(method))
        best = min(self._candidates(shape, rows), key=lambda m: times[m.name] * (_NOTABLE if m.rounds_inputs else 1))
        return best, Choice(best.name, times[best.name] / self._timer(self._gpu.device, trial.unquantized_calls()))

    def _works(self, method: Method, shape: _Shape, trial: _Trial) -> bool:
        reason = why_wrong(partial(trial.error, method), method.tolerance)
        if reason is None:
            return True
        log.warning("Dropped kernel '%s' for %s: %s", method.name, shape.first.signature, reason)
        shape.dropped.add(method.name)
        self._methods.forget_failure()
        return False


def _key(signature: str, rows: int) -> str:
    return f"{signature}, {rows} rows"


class _Trial:
    """One product, to check and to time."""

    def __init__(self, gpu: Gpu, shape: _Shape, rows: int) -> None:
        self._gpu, self._shape, weight = gpu, shape, shape.first
        self._known = KnownProduct(shape.truth, rows, weight.dtype, gpu.device)
        self._x = kernel_input(gpu, self._known.x, weight)
        self._out = gpu.empty(rows, weight.shape[0], dtype=weight.dtype)

    def error(self, method: Method) -> float:
        method.run(self._x, self._shape.first, None, self._out.fill_(torch.nan))
        return self._known.error(self._out)

    def calls(self, method: Method) -> list[Callable[[], object]]:
        """Serving finds no weight in the L2 cache, so take the model's layers in turn."""
        weights = [weight for member in self._shape.members if (weight := member()) is not None]
        turns = islice(cycle(weights), self._turns(self._shape.first.nbytes))
        return [partial(method.run, self._x, weight, None, self._out) for weight in turns]

    def unquantized_calls(self) -> list[Callable[[], object]]:
        outputs, columns = self._out.shape[1], self._x.shape[1]
        nbytes = 2 * outputs * columns
        copies = min(self._turns(nbytes), ceil_div(BEYOND_CACHE, nbytes))
        dense = self._gpu.empty(copies, outputs, columns, dtype=self._x.dtype).normal_(std=0.01)
        turns = islice(cycle(dense), self._turns(nbytes))
        return [partial(torch.mm, self._x, weight.t(), out=self._out) for weight in turns]

    def _turns(self, nbytes: int) -> int:
        return 2 if self._x.shape[0] > 512 else min(max(4, BEYOND_CACHE // nbytes), 16)
