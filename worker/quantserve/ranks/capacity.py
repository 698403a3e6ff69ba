"""Turn each rank's free memory into the cache size that all of them will use."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantserve.engine.blocks import BLOCK_SIZE, blocks_for
from quantserve.engine.step import Capacity
from quantserve.errors import OutOfMemory
from quantserve.options import EngineOptions

log = logging.getLogger(__name__)

_CPU_CACHE_TOKENS = 32768
_CPU_CACHE_BYTES = 4 * 2**30
_SHORTEST_CONTEXT = 256


@dataclass(frozen=True)
class Room:
    """What a rank has left once its weights are loaded."""

    free_bytes: int
    block_bytes: int
    state_slot_bytes: int


def wanted_capacity(options: EngineOptions, max_model_len: int, device: str) -> Capacity:
    # On a CPU a step's time grows with every row, and running streams wait for all of it.
    step_tokens = options.max_num_batched_tokens or (2048 if device == "cuda" else 256)
    seats = min(options.max_num_seqs, step_tokens)
    drafts = options.speculative_config.num_speculative_tokens if options.speculative_config else 0
    return Capacity(
        seats * blocks_for(max_model_len),
        seats,
        min(seats * (drafts + 1), step_tokens),
        step_tokens,
        max_model_len,
        drafts,
    )


def fit_capacity(wanted: Capacity, rooms: Sequence[Room], options: EngineOptions, device: str) -> Capacity:
    budgets = [(room, _budget(room, wanted, options, device)) for room in rooms]
    slots = wanted.draft_tokens + 1
    # Recurrent state may take half of the budget; past that fewer requests run at once.
    affordable = [budget // 2 // (room.state_slot_bytes * slots) for room, budget in budgets if room.state_slot_bytes]
    seats = max(1, min([wanted.seats, *affordable]))
    blocks = min(
        (budget - seats * slots * room.state_slot_bytes) // room.block_bytes if room.block_bytes else wanted.blocks
        for room, budget in budgets
    )
    capacity = replace(wanted, blocks=max(0, min(blocks, wanted.blocks)), seats=seats)
    tokens = capacity.blocks * BLOCK_SIZE
    if tokens >= wanted.max_model_len:
        return capacity
    remedy = _remedy(options, device)
    if options.max_model_len or tokens < min(_SHORTEST_CONTEXT, wanted.max_model_len // 8):
        raise OutOfMemory(
            f"The KV cache has room for {tokens} tokens, fewer than one request of {wanted.max_model_len}. "
            f"Lower --max-model-len, or {remedy}."
        )
    log.warning(
        "The KV cache limits requests to %d of the model's %d tokens. For more, %s.",
        tokens,
        wanted.max_model_len,
        remedy,
    )
    return replace(capacity, max_model_len=tokens)


def _budget(room: Room, wanted: Capacity, options: EngineOptions, device: str) -> int:
    if asked := options.kv_cache_memory_bytes:
        if asked > room.free_bytes:
            raise OutOfMemory(
                f"--kv-cache-memory-bytes asks for {asked / 2**30:.2f} GiB, but a rank has only "
                f"{room.free_bytes / 2**30:.2f} GiB left beside its weights. Lower it."
            )
        return asked
    if device == "cuda":
        return room.free_bytes
    # A CPU's memory is shared with everything else on the machine, so take a modest part unless told otherwise.
    state = room.state_slot_bytes * (wanted.draft_tokens + 1)
    modest = min(
        _CPU_CACHE_BYTES,
        room.free_bytes // 2,
        blocks_for(_CPU_CACHE_TOKENS) * room.block_bytes + wanted.seats * state * 2,
    )
    one_request = blocks_for(wanted.max_model_len) * room.block_bytes
    needed = max(one_request, state) * 2 if state else one_request
    return max(modest, min(needed, room.free_bytes * 4 // 5)) if options.max_model_len else modest


def _remedy(options: EngineOptions, device: str) -> str:
    if device == "cuda" and not options.kv_cache_memory_bytes:
        return "raise --gpu-memory-utilization, lower --max-num-batched-tokens, use --kv-cache-dtype fp8 or add GPUs"
    return "raise --kv-cache-memory-bytes or the memory limit, or use --kv-cache-dtype fp8"
