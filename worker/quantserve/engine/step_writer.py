"""The one author of steps. It knows what the ranks have been told, and tells them nothing twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import PENDING_TOKEN, Chunk, Decodes, NewRequest, PlacedImage, StateSlots, Step


class StepWriter:
    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache
        self._sent_requests: set[int] = set()
        self._ended_requests: list[int] = []
        self._image_users: Counter[bytes] = Counter()  # how many of the sent requests show each image
        self._sent_pixels: set[bytes] = set()
        self._dropped_pixels: list[bytes] = []

    @property
    def owes_step(self) -> bool:
        """Whether the ranks still hold memory for a request that has ended."""
        return bool(self._ended_requests)

    def forget(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.id not in self._sent_requests:
            return
        self._sent_requests.remove(request.id)
        self._ended_requests.append(request.id)
        self._image_users -= Counter(image.digest for image in request.images)
        unused = self._sent_pixels - self._image_users.keys()
        self._sent_pixels -= unused
        self._dropped_pixels += unused

    def write(
        self,
        decodes: Decodes | None,
        rows: Mapping[Sequence, int],
        drafts: Mapping[Sequence, list[int]],
        masks: Mapping[int, list[bytes]] | None,
    ) -> Step:
        """A step of `decodes`, and so many rows of each other sequence, with its drafts. Those move past them.

        With `masks` of None, the step awaits them.
        """
        chunks = [self._advance(sequence, count, drafts.get(sequence)) for sequence, count in rows.items()]
        states = self._cache.assign_states(rows, chunks)
        step = self._with_news(decodes, list(rows), chunks, states, masks)
        self._cache.commit(rows)
        return step

    def write_for_drafter(self, sequences: list[Sequence]) -> Step:
        """Each sequence's last token, for a drafter to continue. The sequences do not move."""
        chunks = []
        for sequence in sequences:
            end = len(sequence.tokens)
            chunks.append(Chunk(sequence.index, end - 1, end, sequence.tokens[-1:], samples=1))
        return self._with_news(None, sequences, chunks, states=[], masks={})

    def _advance(self, sequence: Sequence, rows: int, drafts: list[int] | None) -> Chunk:
        tokens = sequence.tokens
        start = sequence.scheduled
        end = start + rows
        if end > len(tokens):
            new_tokens = [PENDING_TOKEN]
        elif start >= sequence.given_length:
            new_tokens = tokens[start:end]
        else:
            new_tokens = tokens[sequence.given_length : end]
        samples = 0
        if len(tokens) <= end < sequence.max_length:
            samples = 1
            sequence.samples_in_flight += 1
        if drafts:
            new_tokens += drafts
            samples += len(drafts)
            end += len(drafts)
        sequence.scheduled = end
        sequence.steps_in_flight += 1
        return Chunk(sequence.index, start, end, new_tokens, samples)

    def _with_news(
        self,
        decodes: Decodes | None,
        sequences: list[Sequence],
        chunks: list[Chunk],
        states: list[StateSlots],
        masks: Mapping[int, list[bytes]] | None,
    ) -> Step:
        new_requests = []
        admitted = {}
        answers = {}
        pixels: dict[bytes, np.ndarray] = {}
        for sequence, chunk in zip(sequences, chunks, strict=True):
            if not sequence.is_announced:
                sequence.is_announced = True
                sequence.drafter_length = 0
                admitted[sequence.index] = sequence.id
                if len(sequence.tokens) > sequence.given_length:
                    answers[sequence.index] = sequence.tokens[sequence.prompt_length :]
                if sequence.id not in self._sent_requests:
                    new_requests.append(self._new_request(sequence))
            if chunk.start < sequence.prompt_length:
                pixels |= self._new_pixels(sequence, chunk)
        step = Step(
            ended_requests=self._ended_requests,
            dropped_pixels=self._dropped_pixels,
            new_requests=new_requests,
            pixels=pixels,
            admitted=admitted,
            answers=answers,
            new_blocks=self._cache.take_new_blocks(),
            decodes=decodes,
            chunks=chunks,
            states=states,
            masks=masks or {},
            awaits_masks=masks is None,
        )
        self._ended_requests = []
        self._dropped_pixels = []
        return step

    def _new_request(self, sequence: Sequence) -> NewRequest:
        request = sequence.request
        self._sent_requests.add(request.id)
        self._image_users.update(image.digest for image in request.images)
        return NewRequest(
            id=request.id,
            tokens=sequence.tokens[: sequence.given_length],
            prompt_length=sequence.prompt_length,
            sampling=request.sampling,
            images=[PlacedImage(image.start, image.length, image.grid, image.digest) for image in request.images],
            wants_distributions=request.wants_distributions,
            adapter_slot=sequence.adapter_slot,
            pooling=request.pooling,
        )

    def _new_pixels(self, sequence: Sequence, chunk: Chunk) -> dict[bytes, np.ndarray]:
        """An image travels with the first chunk that shows it, so one inside a prefix hit never does."""
        pixels = {}
        for image in sequence.request.images:
            is_shown = chunk.start < image.start + image.length and image.start < chunk.end
            if is_shown and image.digest not in self._sent_pixels:
                self._sent_pixels.add(image.digest)
                pixels[image.digest] = image.pixels
        return pixels
