"""What the leader sends to the ranks for each step, and what comes back.

The ranks remember requests and page tables, so a step holds only what is new.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantserve.engine.messages import Logprobs, Pooling
from quantserve.models.describe.caches import CacheKind
from quantserve.sampling import Sampling

NO_TOKEN = -1  # what the kernels sample from logits that are not finite
PENDING_TOKEN = -2  # stands for the last token that its request sampled, which the leader may not know yet


class PlacedImage(NamedTuple):
    start: int
    length: int
    grid: tuple[int, int]
    digest: bytes  # names its pixels


@dataclass(frozen=True, kw_only=True)
class NewRequest:
    """Sent once, with the request's first chunk. The ranks keep it through preemptions."""

    id: int
    tokens: Sequence[int]  # the prompt, and any answer that is resumed
    prompt_length: int
    sampling: Sampling
    images: Sequence[PlacedImage] = ()
    wants_distributions: bool = False
    adapter_slot: int = -1
    pooling: Pooling | None = None


class NewBlocks(NamedTuple):
    kind: CacheKind
    request_index: int
    first: int  # their place in the page table
    blocks: Sequence[int]


class Chunk(NamedTuple):
    """One request's rows in a step: a piece of its prompt, or its last token and any drafts."""

    request_index: int  # its row in the ranks' tables, for as long as it runs
    start: int  # the first row's position
    end: int
    new_tokens: Sequence[int]  # of its last rows: those that `NewRequest` did not have
    samples: int  # how many of the last rows are sampled: 0 inside a prompt, else 1 plus the drafts


class Decodes(NamedTuple):
    """The persistent batch's rows, in columns. Each is as a chunk of one new token, which is sampled."""

    request_indexes: np.ndarray
    places: np.ndarray
    token_ids: np.ndarray
    state_slots: np.ndarray  # if the model is recurrent: each is read, and then written


class StateSlots(NamedTuple):
    read: int  # the recurrent state that a chunk starts from; -1 for zeros
    writes: Mapping[int, int]  # by the chunk's row, where the state after it is kept


@dataclass(frozen=True, kw_only=True)
class Step:
    """The ranks apply these in order. With no rows, a step only makes them forget."""

    ended_requests: Sequence[int] = ()
    dropped_pixels: Sequence[bytes] = ()
    new_requests: Sequence[NewRequest] = ()
    pixels: Mapping[bytes, np.ndarray] = field(default_factory=dict)  # by digest; only the first stage gets them
    admitted: Mapping[int, int] = field(default_factory=dict)  # request ids, by their new index
    answers: Mapping[int, Sequence[int]] = field(default_factory=dict)  # of those admitted again: all after the prompt
    new_blocks: Sequence[NewBlocks] = ()
    decodes: Decodes | None = None  # the first rows
    chunks: Sequence[Chunk] = ()
    states: Sequence[StateSlots] = ()  # for each chunk, if the model is recurrent
    masks: Mapping[int, Sequence[bytes]] = field(default_factory=dict)  # by request index, one for each sampled row
    # Its masks depend on tokens that are still pending. So it stops at the logits, and its result is empty. The next
    # step brings nothing but those masks, and has the result.
    awaits_masks: bool = False


@dataclass(slots=True, kw_only=True)
class StepResult:
    tokens: list[int] = field(default_factory=list)  # for each sampled row
    kernel_seconds: float = 0.0
    # These are keyed by request index.
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    distributions: dict[int, np.ndarray] = field(default_factory=dict)
    pooled: dict[int, np.ndarray] = field(default_factory=dict)
