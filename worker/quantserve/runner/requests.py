"""What a rank remembers of the requests that it has been sent."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from quantserve.engine.step import Chunk, NewRequest, Step
from quantserve.models.interface import ImageSpan, Model
from quantserve.plan.capacity import Capacity
from quantserve.runner.page_tables import PageTables


class RequestState:
    def __init__(self, new: NewRequest, model: Model) -> None:
        # Its chunks' tokens, up to its first row among a step's `decodes`. A pending one stays so, and after the last
        # chunk may come rejected drafts.
        self.tokens = list(new.tokens)
        self.prompt_length = new.prompt_length
        self.sampling = new.sampling
        self.images = new.images
        self.wants_distributions = new.wants_distributions
        self.adapter_slot = new.adapter_slot
        self.pooling = new.pooling
        self.scores_prompt = new.sampling.prompt_logprobs is not None
        self.positions: np.ndarray | None = None  # with images: [axes, the prompt and one more]
        self.image_shift = 0  # from its place to its position, for text after the prompt
        self.position_offset = 0  # LongRoPE's, for all of its positions
        if new.images:
            spans = [ImageSpan(image.start, image.length, image.grid) for image in new.images]
            self.positions = model.positions(spans, new.prompt_length + 1)
            self.image_shift = int(self.positions[0, -1]) - new.prompt_length


class RequestTable:
    """Kept up to date by each step's news. A running request is found by its index."""

    def __init__(self, model: Model, capacity: Capacity, device: torch.device) -> None:
        self.running: dict[int, RequestState] = {}
        self.pixels: dict[bytes, np.ndarray] = {}
        self.page_tables = {kind: PageTables(capacity, device) for kind in capacity.pages}
        # By request index.
        self.shifts = np.zeros(capacity.max_requests, np.int64)  # from a place after the prompt to its position
        self.adapter_slots = np.zeros(capacity.max_requests, np.int32)
        # The indexes of those that need more than most do.
        self.shifted: set[int] = set()  # its positions are not its places
        self.scored: set[int] = set()
        self.adapted: set[int] = set()
        self._model = model
        self._has_short_context = capacity.short_context > 0
        self._by_id: dict[int, RequestState] = {}
        self._index_of: dict[int, int] = {}

    def take_news(self, step: Step) -> None:
        for request_id in step.ended_requests:
            self._vacate(request_id)
            del self._by_id[request_id]
        for digest in step.dropped_pixels:
            self.pixels.pop(digest, None)  # later stages never had them
        for new in step.new_requests:
            self._by_id[new.id] = RequestState(new, self._model)
        self.pixels |= step.pixels
        for index, request_id in step.admitted.items():
            self._admit(index, request_id, step.answers.get(index))
        for kind, index, first, blocks in step.new_blocks:
            self.page_tables[kind].extend(index, first, blocks)
        for tables in self.page_tables.values():  # this rank's layers may not read them all
            tables.send_backlog()

    def read_chunks(self, chunks: Sequence[Chunk]) -> list[int]:
        """Add the chunks' new tokens to their requests. Returns the token of every row."""
        token_ids: list[int] = []
        for index, start, end, new_tokens, _ in chunks:
            tokens = self.running[index].tokens
            if start == len(tokens):  # decoding
                tokens += new_tokens
                token_ids += new_tokens
            elif start > len(tokens):  # after `decodes`
                token_ids += new_tokens
            else:
                tokens[end - len(new_tokens) : end] = new_tokens
                token_ids += tokens[start:end]
        return token_ids

    def _admit(self, index: int, request_id: int, answer: Sequence[int] | None) -> None:
        self._vacate(request_id)
        request = self.running[index] = self._by_id[request_id]
        self._index_of[request_id] = index
        if answer is not None:
            request.tokens[request.prompt_length :] = answer
        if self._has_short_context:
            request.position_offset = self._model.position_offset(len(request.tokens))
        self.shifts[index] = request.position_offset + request.image_shift
        self.adapter_slots[index] = request.adapter_slot
        self.shifted.discard(index)
        if request.images or request.position_offset:
            self.shifted.add(index)
        self.scored.discard(index)
        if request.scores_prompt or request.wants_distributions:
            self.scored.add(index)
        self.adapted.discard(index)
        if request.adapter_slot >= 0:
            self.adapted.add(index)

    def _vacate(self, request_id: int) -> None:
        """The ranks are not told of a preemption, so another request may have its index by now."""
        index = self._index_of.pop(request_id, None)
        if index is not None and self.running.get(index) is self._by_id[request_id]:
            del self.running[index]
