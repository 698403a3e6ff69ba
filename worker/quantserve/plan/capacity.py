"""Size the caches from the memory that each rank has left. `inspect` estimates that memory, and `serve` measures it."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from quantserve.models.describe.caches import BLOCK_SIZE, FULL, RECURRENT, CacheKind, blocks_for
from quantserve.options import EngineOptions

GRAPH_ROWS = 2048  # the most in a graph: a larger step takes a GPU far longer than its launches take the host
DECODE_GRAPH_ROWS = 256  # the most in a graph that decodes, or that samples
CHECKPOINT_TOKENS = 256  # the closest that a prompt's recurrent states are kept for the prefix cache
USEFUL_CONTEXT = 4096  # without --max-model-len the context shrinks to the cache, but less than this is no fit

_CPU_CACHE_TOKENS = 32768
_CPU_CACHE_BYTES = 4 * 2**30
_CPU_CHECKPOINTS = 16
_LONG_REQUEST_TOKENS = 8192  # a window gets at least the share of the cache that such a request needs


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The sizes that the scheduler and every rank agree on."""

    cache: Mapping[CacheKind, int]  # each group's blocks, or its state slots
    max_requests: int  # that run at once
    step_chunks: int  # at least `max_requests`; a recorded step gives each draft a chunk of its own
    step_tokens: int
    max_model_len: int
    draft_tokens: int = 0
    image_tokens: int = 0  # of the largest image, if a step must hold each one whole
    short_context: int = 0  # LongRoPE: a sequence that outgrows so many tokens is recomputed
    whole_prompts: bool = False  # a step must hold all of any prompt that it has

    @property
    def _longest_span(self) -> int:
        return self.max_model_len if self.whole_prompts else self.image_tokens

    @property
    def most_rows(self) -> int:
        """A step passes `step_tokens` only for what cannot be cut, and would not fit beside every other request."""
        return max(self.step_tokens, self._longest_span + self.max_requests - 1)

    @property
    def uncut_rows(self) -> int:
        """The most rows that a sequence may need at once, beyond its next token's."""
        return max(self.draft_tokens, self._longest_span)

    def group_of(self, kind: CacheKind) -> CacheKind:
        """A window that has no group of its own never slides, or is a draft model's."""
        return kind if kind.recurrent or kind in self.cache else FULL

    @property
    def pages(self) -> dict[CacheKind, int]:
        return {kind: blocks for kind, blocks in self.cache.items() if not kind.recurrent}

    @property
    def cache_tokens(self) -> int:
        """Of the group that keeps the most."""
        return max(self.pages.values(), default=blocks_for(self.max_model_len)) * BLOCK_SIZE


@dataclass(frozen=True, kw_only=True)
class CacheCosts:
    """One rank's bytes."""

    groups: Mapping[CacheKind, int]  # for a block, or a state slot
    draft_state: int = 0  # for a request, if a draft model is recurrent

    def of(self, cache: Mapping[CacheKind, int], requests: int = 0) -> int:
        groups = sum(size * self.groups.get(kind, 0) for kind, size in cache.items())
        return groups + requests * self.draft_state


def window_blocks(window: int, uncut_rows: int) -> int:
    """The blocks that a sequence needs: its window, its drafts or an image, and a part of a block at each end."""
    return blocks_for(window) + blocks_for(uncut_rows) + 2


def wanted_capacity(
    options: EngineOptions,
    max_model_len: int,
    costs: Sequence[CacheCosts],
    *,
    image_tokens: int = 0,
    short_context: int = 0,
    whole_prompts: bool = False,
    has_streams: bool = True,
) -> Capacity:
    """What would be used if memory were no limit."""
    # On a CPU a step's time grows with every row, and running streams wait for all of it.
    cpu_step = 256 if has_streams else 1024
    usual_step = cpu_step if options.device == "cpu" else 2048
    step_tokens = options.max_num_batched_tokens or usual_step
    requests = min(options.max_num_seqs, step_tokens)
    drafts = options.speculative_config.num_speculative_tokens if options.speculative_config else 0

    cache = {}
    for kind in dict.fromkeys(kind for rank in costs for kind in rank.groups):
        if not kind.recurrent:
            cache[kind] = requests * blocks_for(max_model_len)
            continue
        cache[kind] = requests * (drafts + 1)
        if options.enable_prefix_caching:
            cache[kind] += requests * (max_model_len // CHECKPOINT_TOKENS + 1)
    return Capacity(
        cache=cache,
        max_requests=requests,
        step_chunks=min(requests * (drafts + 1), step_tokens),
        step_tokens=step_tokens,
        max_model_len=max_model_len,
        draft_tokens=drafts,
        image_tokens=min(image_tokens, max_model_len),
        short_context=short_context,
        whole_prompts=whole_prompts,
    )


def fit_capacity(
    wanted: Capacity, costs: Sequence[CacheCosts], free_bytes: Sequence[int], options: EngineOptions
) -> Capacity:
    """The most of `wanted` that fits on every rank. Its `max_model_len` may have shrunk, as far as 0."""
    budgets = [_cache_budget(wanted, rank, free, options) for rank, free in zip(costs, free_bytes, strict=True)]
    ranks = list(zip(costs, budgets, strict=True))
    context = needed_context(options, wanted.max_model_len)
    requests = _fit_requests(wanted, ranks, context)
    states = _fit_states(wanted, ranks, requests)

    shares = _window_shares(wanted, costs)
    sizes = range(math.ceil(max(wanted.pages.values(), default=0) / min(shares.values(), default=1)) + 1)

    def largest(pages_for: Callable[[int], dict[CacheKind, int]]) -> Capacity:
        def overflows(size: int) -> bool:
            cache = pages_for(size) | states
            return any(rank.of(cache, requests) > budget for rank, budget in ranks)

        size = bisect_right(sizes, False, key=overflows) - 1
        if size < 0:
            return replace(wanted, cache=dict.fromkeys(wanted.cache, 0), max_model_len=0)
        pages = pages_for(size)
        longest = _longest_context(wanted, pages)
        return replace(wanted, cache=pages | states, max_requests=requests, max_model_len=longest)

    balanced = largest(partial(_balanced_pages, wanted, shares))
    if balanced.max_model_len >= context:
        return balanced
    lean = largest(partial(_lean_pages, wanted, context))
    return lean if lean.max_model_len >= context else balanced


def needed_context(options: EngineOptions, max_model_len: int) -> int:
    return options.max_model_len or min(max_model_len, USEFUL_CONTEXT)


def _cache_budget(wanted: Capacity, costs: CacheCosts, free_bytes: int, options: EngineOptions) -> int:
    if asked := options.kv_cache_memory_bytes:
        return asked if asked <= free_bytes else 0
    if options.device != "cpu":
        return free_bytes

    # A CPU's memory is shared with everything else on the machine, so take a modest part, or what one request needs.
    state = _request_state_bytes(wanted, costs)
    usual_pages = dict.fromkeys(wanted.pages, blocks_for(_CPU_CACHE_TOKENS))
    usual = costs.of(usual_pages | {RECURRENT: _CPU_CHECKPOINTS}) + 2 * wanted.max_requests * state
    modest = min(usual, _CPU_CACHE_BYTES, free_bytes // 2)
    one_request = _context_bytes(wanted, costs, needed_context(options, wanted.max_model_len))
    if state:
        one_request = 2 * max(one_request, state)
    return max(modest, min(one_request, free_bytes * 4 // 5))


def _fit_requests(wanted: Capacity, ranks: Sequence[tuple[CacheCosts, int]], context: int) -> int:
    """Recurrent state may take half of a budget, if that leaves one `context`. Past that, fewer requests run."""
    requests = wanted.max_requests
    for costs, budget in ranks:
        if state := _request_state_bytes(wanted, costs):
            room = min(budget // 2, budget - _context_bytes(wanted, costs, context))
            requests = min(requests, room // state)
    return max(requests, 1)


def _fit_states(wanted: Capacity, ranks: Sequence[tuple[CacheCosts, int]], requests: int) -> dict[CacheKind, int]:
    """Beyond the requests' own slots, checkpoints get half of what a full context leaves, within state's half."""
    if RECURRENT not in wanted.cache:
        return {}
    own_slots = requests * (wanted.draft_tokens + 1)
    checkpoints = wanted.cache[RECURRENT] - wanted.max_requests * (wanted.draft_tokens + 1)
    for costs, budget in ranks:
        if RECURRENT in costs.groups:
            taken = requests * _request_state_bytes(wanted, costs)
            left = budget - taken - _context_bytes(wanted, costs, wanted.max_model_len)
            room = min(budget // 2 - taken, left // 2)
            checkpoints = min(checkpoints, room // costs.groups[RECURRENT])
    return {RECURRENT: own_slots + max(checkpoints, 0)}


def _window_shares(wanted: Capacity, costs: Sequence[CacheCosts]) -> dict[CacheKind, float]:
    """For each window, the tokens that it gets for each of full attention's.

    Short requests need as many of both, and long ones few of a window's. Equal bytes serve the two alike.
    """
    windows = [kind for kind in wanted.pages if kind.window]
    window_bytes = sum(rank.of(dict.fromkeys(windows, 1)) for rank in costs)
    full_bytes = sum(rank.of({FULL: 1}) for rank in costs)
    long_request = blocks_for(min(wanted.max_model_len, _LONG_REQUEST_TOKENS))
    shares = {}
    for kind in windows:
        needed = window_blocks(kind.window or 0, wanted.uncut_rows) / long_request
        shares[kind] = min(1.0, max(full_bytes / window_bytes, needed))
    return shares


def _balanced_pages(wanted: Capacity, shares: Mapping[CacheKind, float], blocks: int) -> dict[CacheKind, int]:
    """Each paged group's size, when full attention has so many `blocks`."""
    pages = {}
    for kind, most in wanted.pages.items():
        size = blocks
        if kind.window:
            one_prefill = window_blocks(kind.window, wanted.uncut_rows) + blocks_for(wanted.step_tokens)
            size = min(blocks, max(one_prefill, math.ceil(blocks * shares[kind])))
        pages[kind] = min(size, most)
    return pages


def _lean_pages(wanted: Capacity, context: int, blocks: int) -> dict[CacheKind, int]:
    """Full attention has just one `context`, and each window so many `blocks`."""
    return {kind: min(blocks, most) if kind.window else blocks_for(context) for kind, most in wanted.pages.items()}


def _longest_context(wanted: Capacity, pages: Mapping[CacheKind, int]) -> int:
    longest = wanted.max_model_len
    for kind, blocks in pages.items():
        slides = kind.window and blocks >= window_blocks(kind.window, wanted.uncut_rows)
        if not slides:
            longest = min(longest, blocks * BLOCK_SIZE)
    return longest


def _context_bytes(wanted: Capacity, costs: CacheCosts, context: int) -> int:
    """Of the fewest pages that one request can run in."""
    spans = [window_blocks(kind.window, wanted.uncut_rows) for kind in wanted.pages if kind.window]
    return costs.of(_lean_pages(wanted, context, min(blocks_for(context), max(spans, default=0))))


def _request_state_bytes(wanted: Capacity, costs: CacheCosts) -> int:
    return costs.of({RECURRENT: wanted.draft_tokens + 1}, requests=1)
