"""Bring started ranks to a running engine: load, size the cache, and choose how steps overlap."""

from __future__ import annotations

import logging

from quantserve.engine.blocks import BLOCK_SIZE
from quantserve.engine.core import EngineCore
from quantserve.engine.loop import EngineLoop
from quantserve.engine.messages import EngineStats
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.speculation import Speculator, StepCosts
from quantserve.engine.step import Capacity, Ranks
from quantserve.plan import Plan
from quantserve.ranks.capacity import fit_capacity, wanted_capacity
from quantserve.text.grammar_cache import GrammarCache

log = logging.getLogger(__name__)

_TIMED_ROWS = {"cpu": (1, 2, 4, 8, 32), "cuda": (1, 4, 16, 64, 256)}


def assemble(plan: Plan, ranks: Ranks, device: str, grammars: GrammarCache) -> EngineLoop:
    options = plan.options
    wanted = wanted_capacity(options, plan.max_model_len, device)
    loaded = ranks.call("load", wanted.step_tokens)
    rooms = ranks.call("measure", wanted)
    capacity = fit_capacity(wanted, rooms, options, device)
    ahead = runs_ahead(plan, device)
    ranks.call("allocate", capacity, ahead)
    log.info(
        "Loaded %.2f GiB of weights (%s) for the %s kernels. The KV cache holds %d tokens in %.2f GiB a rank.",
        sum(rank.weight_bytes for rank in plan.ranks) / 2**30,
        ", ".join(plan.formats),
        loaded[0][0],
        capacity.blocks * BLOCK_SIZE,
        capacity.blocks * max(room.block_bytes for room in rooms) / 2**30,
    )

    stats = EngineStats(BLOCK_SIZE, capacity.blocks, kernel_fallbacks=sum(fallbacks for _, fallbacks in loaded))
    prefix_caching = options.enable_prefix_caching and not plan.has_recurrent_state
    if prefix_caching != options.enable_prefix_caching:
        log.info("Prefix caching is off: this model's recurrent state cannot be rebuilt from cached blocks.")
    if speculation := options.speculative_config:
        # Drafting needs every earlier result, so one step at a time passes through the pipeline.
        scheduler = Scheduler(capacity, stats, prefix_caching=prefix_caching)
        speculator = Speculator(speculation, ranks, scheduler, stats, _time_steps(ranks, capacity, device))
        core = EngineCore(ranks, scheduler, stats, 1, speculator)
    else:
        scheduler = Scheduler(capacity, stats, prefix_caching=prefix_caching, stages=plan.pipeline, runs_ahead=ahead)
        core = EngineCore(ranks, scheduler, stats, plan.pipeline + ahead)
    return EngineLoop(core, plan.vocab_size, grammars.start)


def runs_ahead(plan: Plan, device: str) -> bool:
    """Whether the host prepares a step while the last one runs. On a CPU they would only share the cores."""
    return device == "cuda" and plan.pipeline == 1 and plan.options.speculative_config is None


def timed_rows(device: str, most: int) -> list[int]:
    """`most` is among them: from one row alone, a second would seem to cost as much as the first."""
    return sorted({min(rows, most) for rows in _TIMED_ROWS[device]})


def _time_steps(ranks: Ranks, capacity: Capacity, device: str) -> StepCosts:
    sizes = timed_rows(device, capacity.step_sequences)
    target, draft = [], []
    for rows in sizes:
        trials = [ranks.call("time_step", rows)[-1] for _ in range(3)]
        target.append(min(seconds for seconds, _ in trials))
        draft.append(min(seconds for _, seconds in trials))
    return StepCosts(sizes, target, draft)
