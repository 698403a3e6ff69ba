"""Whether the cache that fits is enough to serve with."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from quantserve.errors import OutOfMemory, Problem
from quantserve.options import EngineOptions
from quantserve.plan.capacity import Capacity, fit_capacity
from quantserve.plan.memory import cache_costs, wanted_by
from quantserve.plan.plan import Plan

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 256


def check_capacity(capacity: Capacity, wanted: Capacity, free_bytes: Sequence[int], options: EngineOptions) -> None:
    """The context may shrink to the cache, unless it was asked for or would be useless."""
    asked = options.kv_cache_memory_bytes
    if asked and asked > min(free_bytes):
        raise OutOfMemory(
            f"--kv-cache-memory-bytes asks for {asked / 2**30:.2f} GiB, but a rank has only "
            f"{min(free_bytes) / 2**30:.2f} GiB left beside its weights. Lower it."
        )
    tokens = capacity.max_model_len
    if tokens == wanted.max_model_len:
        return
    remedy = "raise --kv-cache-memory-bytes or the memory limit, or use --kv-cache-dtype fp8"
    if options.device == "cuda" and not asked:
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens, use --kv-cache-dtype fp8 or add GPUs"
    if options.max_model_len or tokens == 0 or tokens < min(_SHORTEST_CONTEXT, wanted.max_model_len // 8):
        raise OutOfMemory(
            f"The KV cache has room for {tokens} tokens, fewer than one request of {wanted.max_model_len}. "
            f"Lower --max-model-len, or {remedy}."
        )
    message = "The KV cache limits requests to %d of the model's %d tokens. For more, %s."
    log.warning(message, tokens, wanted.max_model_len, remedy)


def check_asked_cache(plan: Plan) -> list[Problem]:
    """What `serve` will find on any device, if --kv-cache-memory-bytes is too small."""
    options = plan.options
    if not (options.kv_cache_memory_bytes and plan.ranks):
        return []
    costs = cache_costs(plan, plan.ranks)
    wanted = wanted_by(plan, costs)
    free_bytes = [options.kv_cache_memory_bytes] * len(costs)
    try:
        check_capacity(fit_capacity(wanted, costs, free_bytes, options), wanted, free_bytes, options)
    except OutOfMemory as error:
        return [Problem("does_not_fit", str(error))]
    return []
