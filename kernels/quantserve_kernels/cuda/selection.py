"""Choose a method for each weight shape and number of rows, by checking and timing them on the device."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from quantserve_kernels.cuda.choices import Choice, read_choices, write_choices
from quantserve_kernels.cuda.gpu import Gpu, power_of_two_above
from quantserve_kernels.cuda.guard import SETTING, Guard
from quantserve_kernels.cuda.methods import BUCKETS, Method, Methods
from quantserve_kernels.cuda.packing import PackedWeight
from quantserve_kernels.cuda.timing import NOTABLE, Timer, seconds_each
from quantserve_kernels.cuda.trial import Trial
from quantserve_kernels.cuda.truth import Truth
from quantserve_kernels.ops import Unusable
from quantserve_kernels.weight import QuantWeight

log = logging.getLogger(__name__)

_BUDGET_SECONDS = 55  # a method's compilation may overrun it, by a second or two
_MOST_RESULTS = 2**27  # an output head is never asked for thousands of rows


@dataclass
class _Shape:
    """The weights that share a signature."""

    first: PackedWeight
    truth: Truth  # of the first
    others: list[weakref.ref[PackedWeight]] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)


class Selector:
    def __init__(self, gpu: Gpu, methods: Methods, guard: Guard, timer: Timer = seconds_each) -> None:
        self._gpu, self._methods, self._guard, self._timer = gpu, methods, guard, timer
        self._shapes: dict[str, _Shape] = {}
        self._chosen: dict[tuple[str, int], Method] = {}

    def add(self, weight: QuantWeight, packed: PackedWeight) -> None:
        if packed.signature in self._shapes:
            self._shapes[packed.signature].others.append(weakref.ref(packed))
        else:
            self._shapes[packed.signature] = _Shape(packed, Truth.of(weight))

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
        slow = sorted((choice.slowdown, key) for key, choice in choices.items() if choice.slowdown > NOTABLE)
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
                if self._works(guess, shape, self._trial(shape, rows)):
                    self._chosen[signature, rows] = guess

    def _candidates(self, shape: _Shape, rows: int) -> list[Method]:
        left = [method for method in self._methods.candidates(shape.first, rows) if method.name not in shape.dropped]
        if not left:
            raise Unusable(
                f"No kernel multiplies {rows} rows by a {shape.first.signature} weight correctly on "
                f"{self._gpu.name}; the log says how each failed, unless {SETTING} excludes it. "
                "Use --kernels reference, and report this."
            )
        return left

    def _choose(self, shape: _Shape, rows: int, known: Choice | None, deadline: float) -> tuple[Method, Choice] | None:
        """None if time ran out."""
        if time.monotonic() > deadline:
            return None
        trial, candidates = self._trial(shape, rows), self._candidates(shape, rows)
        for method in candidates:  # a remembered choice is still checked, which also compiles it
            if known and method.name == known.method and self._works(method, shape, trial):
                return method, known
        times = {}
        for method in self._candidates(shape, rows):
            if time.monotonic() > deadline:
                return None
            if self._works(method, shape, trial):
                with self._guard.watching(method.name):
                    times[method.name] = self._timer(self._gpu.device, trial.calls(method))
        best = min(self._candidates(shape, rows), key=lambda method: times[method.name] * method.handicap)
        return best, Choice(best.name, times[best.name] / self._timer(self._gpu.device, trial.unquantized_calls()))

    def _trial(self, shape: _Shape, rows: int) -> Trial:
        others = [weight for other in shape.others if (weight := other()) is not None]
        return Trial(self._gpu, shape.truth, [shape.first, *others], rows, is_head=shape.first.is_head)

    def _works(self, method: Method, shape: _Shape, trial: Trial) -> bool:
        reason = self._guard.why_wrong(method.name, partial(trial.error, method), method.tolerance)
        if reason is None:
            return True
        log.warning("Dropped kernel '%s' for %s: %s", method.name, shape.first.signature, reason)
        shape.dropped.add(method.name)
        self._methods.forget_failure()
        return False


def _key(signature: str, rows: int) -> str:
    return f"{signature}, {rows} rows"
