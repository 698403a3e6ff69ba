"""Steps that a rank writes for itself before it serves: to warm up, time, measure memory, and trace a fault."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quantserve.engine.step import Chunk, NewBlocks, NewRequest, StateSlots, Step
from quantserve.models.describe.caches import blocks_for
from quantserve.plan.capacity import Capacity
from quantserve.sampling import Sampling

TRIAL_ID = -1


def trial_capacity(wanted: Capacity, tokens: int) -> Capacity:
    """Just enough cache for one request of so many tokens."""
    cache = {kind: 1 if kind.recurrent else blocks_for(tokens) for kind in wanted.cache}
    return replace(wanted, cache=cache, max_requests=1)


def trial_step(capacity: Capacity, tokens: list[int], sampling: Sampling, chunks: Sequence[Chunk]) -> Step:
    """One request at index 0, in the first blocks and state slot. Several chunks overwrite each other there."""
    blocks = range(blocks_for(len(tokens)))
    return Step(
        new_requests=[NewRequest(id=TRIAL_ID, tokens=tokens, prompt_length=len(tokens), sampling=sampling)],
        admitted={0: TRIAL_ID},
        new_blocks=[NewBlocks(kind, 0, 0, blocks) for kind in capacity.pages],
        chunks=chunks,
        states=[StateSlots(-1, {chunk.end - 1: 0}) for chunk in chunks],
    )


def warm_up_steps(capacity: Capacity, vocab_size: int) -> list[Step]:
    """Between them they launch each of the sampler's kernels, so that no request waits for one to be compiled."""
    samplings = [
        Sampling(max_tokens=1, temperature=0, logprobs=1),
        Sampling(max_tokens=1, logit_bias={0: 1.0}),
        Sampling(max_tokens=1, top_p=0.9, repetition_penalty=1.1),
    ]
    masks = {0: [b"\xff" * (vocab_size // 8 + 1)]}
    steps = [replace(trial_step(capacity, [0], each, [prefill(1, samples=1)]), masks=masks) for each in samplings]
    return [*steps, Step(ended_requests=[TRIAL_ID])]


def prefill(length: int, *, samples: int) -> Chunk:
    return Chunk(request_index=0, start=0, end=length, new_tokens=(), samples=samples)


def heaviest_chunks(wanted: Capacity) -> list[Chunk]:
    """As many sampled rows as a step can have, and prompt tokens to fill it up."""
    samples = min(wanted.draft_tokens + 1, wanted.step_tokens // wanted.max_requests, wanted.max_model_len)
    spare = wanted.most_rows - samples * wanted.max_requests
    chunks = []
    for _ in range(wanted.max_requests):
        length = min(samples + spare, wanted.max_model_len)
        spare -= length - samples
        chunks.append(prefill(length, samples=min(length, wanted.draft_tokens + 1)))
    return chunks
