"""Bring started ranks to a running engine: load, size the caches, and choose how steps overlap."""

from __future__ import annotations

import logging

from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.core import EngineCore
from quantserve.engine.loop import EngineLoop
from quantserve.engine.messages import EngineStats
from quantserve.engine.outboxes import Outboxes
from quantserve.engine.pacer import StepCosts
from quantserve.engine.ranks import RankCalls, Ranks
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.speculation import Speculator
from quantserve.engine.work import Work
from quantserve.models.describe.caches import BLOCK_SIZE
from quantserve.plan import Plan
from quantserve.plan.capacity import Capacity, fit_capacity
from quantserve.plan.enough_cache import check_capacity
from quantserve.plan.memory import cache_costs, wanted_by
from quantserve.text.grammar_cache import GrammarCache

log = logging.getLogger(__name__)

_TIMED_ROWS = {"cpu": (1, 2, 4, 8, 32), "cuda": (1, 4, 16, 64, 256)}
_TIMINGS = 3


def assemble(plan: Plan, ranks: Ranks, grammars: GrammarCache, outboxes: Outboxes | None = None) -> EngineLoop:
    options = plan.options
    costs = cache_costs(plan, plan.ranks)
    wanted = wanted_by(plan, costs)
    loaded = ranks.call(RankCalls.load, wanted.most_rows)
    free_bytes = ranks.call(RankCalls.free_memory, wanted)
    capacity = fit_capacity(wanted, costs, free_bytes, options)
    check_capacity(capacity, wanted, free_bytes, options)
    ranks.call(RankCalls.allocate, capacity, runs_ahead(plan))
    log.info(
        "Loaded %.2f GiB of weights (%s) for the %s kernels. The KV cache holds %d tokens in %.2f GiB a rank.",
        sum(rank.weight_bytes for rank in plan.ranks) / 2**30,
        ", ".join(plan.formats),
        loaded[0].kernels,
        capacity.cache_tokens,
        max(rank.of(capacity.cache, capacity.max_requests) for rank in costs) / 2**30,
    )
    fallbacks = sum(rank.fallbacks for rank in loaded)
    stats = EngineStats(BLOCK_SIZE, sum(capacity.pages.values()), kernel_fallbacks=fallbacks)
    core = _make_core(plan, ranks, capacity, stats)
    ranks.begin_serving()
    return EngineLoop(core, plan.vocab_size, grammars.start, outboxes)


def runs_ahead(plan: Plan) -> bool:
    """Whether the host prepares a step while the last one runs. On a CPU they would only share the cores."""
    return plan.options.device == "cuda" and plan.pipeline == 1 and plan.options.speculative_config is None


def timed_rows(device: str, most: int) -> list[int]:
    """`most` is among them: from one row alone, a second would seem to cost as much as the first."""
    return sorted({min(rows, most) for rows in _TIMED_ROWS[device]})


def _make_core(plan: Plan, ranks: Ranks, capacity: Capacity, stats: EngineStats) -> EngineCore:
    options = plan.options
    speculation = options.speculative_config
    # Drafting needs every earlier result, so one step at a time passes through the pipeline.
    micro_batches = 1 if speculation else plan.pipeline
    scheduler = Scheduler(
        capacity,
        CacheManager(capacity, prefix_caching=options.enable_prefix_caching and not capacity.whole_prompts),
        stats,
        Work.of(plan.model, capacity.max_model_len),
        uses_priority=options.scheduling_policy == "priority",
        micro_batches=micro_batches,
        runs_ahead=runs_ahead(plan),
    )
    speculator = None
    if speculation:
        costs = _time_steps(ranks, timed_rows(options.device, capacity.step_chunks))
        speculator = Speculator(speculation, ranks, scheduler, stats, costs)
    depth = 2 if runs_ahead(plan) else micro_batches
    return EngineCore(ranks, scheduler, stats, depth=depth, speculator=speculator, adapter_slots=plan.adapter_slots)


def _time_steps(ranks: Ranks, sizes: list[int]) -> StepCosts:
    """The sizes take turns, so that a slow moment of the machine does not make one of them look dear."""
    rounds = [[ranks.call(RankCalls.time_step, rows)[-1] for rows in sizes] for _ in range(_TIMINGS)]
    target = []
    draft = []
    for timings in zip(*rounds, strict=True):
        target.append(min(seconds.target for seconds in timings))
        draft.append(min(seconds.draft for seconds in timings))
    return StepCosts(sizes, target, draft)
