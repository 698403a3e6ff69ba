"""Choose between our layout and Humming's as weights are packed, so that only one copy of each ever stays."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

import torch

from quantserve_kernels.cuda.choices import Choice, read_choices, write_choices
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.guard import Guard
from quantserve_kernels.cuda.libraries import give_folders
from quantserve_kernels.cuda.methods import BUCKETS, Method, Methods
from quantserve_kernels.cuda.packing import Layout, PackedWeight
from quantserve_kernels.cuda.timing import BEYOND_CACHE, NOTABLE, Timer, seconds_each
from quantserve_kernels.cuda.trial import MOST_TURNS, Trial
from quantserve_kernels.cuda.truth import TOLERANCE, Truth
from quantserve_kernels.weight import QuantWeight

if TYPE_CHECKING:
    from quantserve_kernels.cuda.humming_layout import Humming, HummingWeight

log = logging.getLogger(__name__)

_CHECKED_ROWS = tuple(bucket // 2 + 1 for bucket in BUCKETS)  # one in each, with a ragged last tile
_TIMED_ROWS = (1, 32, 2048)  # one stream, a batch and a prefill, which count alike
_NEVER = 1e30  # seconds, if no method is right


class LayoutSelector:
    """The first weight of each signature decides for the others, but each of them is checked."""

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, methods: Methods, guard: Guard, path: Path, timer: Timer = seconds_each
    ) -> None:
        self._gpu, self._dtype, self._methods, self._guard, self._timer = gpu, dtype, methods, guard, timer
        self._path = path
        self._wins: dict[str, bool] = {}  # by signature
        self._checked: set[object] = set()  # Humming's configs, all of whose kernels are right

    @cached_property
    def humming(self) -> Humming:
        """Only asked for under the guard, so that a library which cannot be imported is only dropped."""
        give_folders("humming")
        from quantserve_kernels.cuda.humming_layout import Humming

        return Humming(self._gpu, self._dtype)

    def better_layout(self, weight: QuantWeight, ours: PackedWeight) -> HummingWeight | None:
        signature, key = ours.signature, f"{ours.signature}, layout"
        if signature not in self._wins and (known := read_choices(self._path).get(key)):
            self._wins[signature] = known.method == "humming"
        if not self._wins.get(signature, True):
            return None

        truth = Truth.of(weight)
        theirs = self._checked_layout(weight, truth, signature)
        if theirs is None:
            return None
        if signature not in self._wins:
            slowdown = self._slowdown(truth, ours, theirs)
            self._wins[signature] = slowdown * NOTABLE < 1
            write_choices(self._path, {key: Choice("humming" if self._wins[signature] else "triton", slowdown)})
            log.info("For %s, Humming takes %.2f times as long as our kernels.", signature, slowdown)
        return theirs if self._wins[signature] else None

    def _checked_layout(self, weight: QuantWeight, truth: Truth, signature: str) -> HummingWeight | None:
        """Our copy is about to go, so nothing could take over from a kernel that failed later."""
        theirs = None

        def pack_and_measure_error() -> float:
            nonlocal theirs
            theirs = self.humming.pack(weight)
            if theirs is None:
                return 0.0
            row_counts = [1] if theirs.config in self._checked else _CHECKED_ROWS
            return max(Trial(self._gpu, truth, [theirs], rows).error(self.humming.method) for rows in row_counts)

        if reason := self._guard.why_wrong("humming", pack_and_measure_error, TOLERANCE):
            log.warning("Dropped kernel 'humming' for %s: %s", signature, reason)
            self._wins[signature] = False
            if theirs is not None:
                self.humming.forget_failure()
            return None
        if theirs is not None:
            self._checked.add(theirs.config)
        return theirs

    def _slowdown(self, truth: Truth, ours: PackedWeight, theirs: HummingWeight) -> float:
        """Humming's time over that of our best method."""
        copies = range(min(MOST_TURNS, ceil_div(BEYOND_CACHE, ours.nbytes)))  # so that none is in the L2 cache
        our_copies = [replace(ours, words=ours.words.clone(), scales=ours.scales.clone()) for _ in copies]
        their_copies = [theirs.clone() for _ in copies]
        ratios = []
        for rows in _TIMED_ROWS:
            our_seconds = self._best_seconds(self._methods.candidates(ours, rows), truth, our_copies, rows)
            their_seconds = self._best_seconds([self.humming.method], truth, their_copies, rows)
            ratios.append(their_seconds / our_seconds)
        return geometric_mean(ratios)

    def _best_seconds(self, methods: Sequence[Method], truth: Truth, weights: Sequence[Layout], rows: int) -> float:
        trial, best = Trial(self._gpu, truth, weights, rows), _NEVER
        for method in methods:
            if self._guard.why_wrong(method.name, partial(trial.error, method), method.tolerance):
                self._methods.forget_failure()
                continue
            with self._guard.watching(method.name):
                best = min(best, self._timer(self._gpu.device, trial.calls(method)) * method.handicap)
        return best
