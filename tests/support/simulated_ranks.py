"""Ranks with no model. A cache entry holds a hash of the prefix it was computed from, and every read checks it."""

import random
from collections import deque
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch

from quantserve.engine.allowances import LEAST_WORK
from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.core import EngineCore
from quantserve.engine.messages import EngineStats, Image, Request
from quantserve.engine.outboxes import one_by_one
from quantserve.engine.pacer import StepCosts
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.speculation import Speculator
from quantserve.engine.step import PENDING_TOKEN, Chunk, StateSlots, Step, StepResult
from quantserve.engine.work import Work
from quantserve.models.describe.caches import BLOCK_SIZE, FULL, RECURRENT
from quantserve.options import Speculation
from quantserve.plan.capacity import Capacity
from quantserve.runner.images import shown_images, tokens_ahead
from quantserve.runner.page_tables import StepTables
from quantserve.runner.requests import RequestTable
from quantserve.sampling import Sampling

VOCABULARY = 7
DRAFTS = 3
FREE = Work(row=1, sample=0, report=0, attending={}, reading={})  # no request meets its allowance
COSTLY = Work(row=1, sample=LEAST_WORK // 2, report=0, attending={64: LEAST_WORK // 500}, reading={64: 500_000})
MODES = ["plain", "ahead", "pipeline", "ngram", "draft_model"]


def extend(prefix, token):
    return hash((prefix, token))


def prefixes(tokens, images=(), offset=0):
    """The hash at each position. An image's token stands for the whole image, as it has seen all of it."""
    seen = list(tokens)
    for image in images:
        for position in range(image.start, min(image.start + image.length, len(seen))):
            seen[position] = int.from_bytes(image.digest) + image.length
    return list(accumulate(seen, extend, initial=offset))[1:]


def blank_image(start, length, digest=b"cat"):
    return Image(start=start, length=length, grid=(1, length), digest=digest, pixels=np.zeros((1, 1, 3), np.uint8))


def offset_of(length, short_context):
    return short_context if length > short_context else 0


def true_answer(request, longest, short_context=0):
    answer, prefix = [], prefixes(request.prompt, request.images, offset_of(len(request.prompt), short_context))[-1]
    while len(answer) < min(request.sampling.max_tokens, longest - len(request.prompt)):
        answer.append(prefix % VOCABULARY)
        if answer[-1] in request.sampling.stop_token_ids:
            break
        prefix = extend(prefix, answer[-1])
        if len(request.prompt) + len(answer) == short_context + 1:
            prefix = prefixes([*request.prompt, *answer], request.images, short_context)[-1]
    return answer


def as_chunks(step, is_recurrent=False):
    """The same step, with a chunk for each of its `decodes`."""
    if step.decodes is None:
        return step
    indexes, places, tokens, slots = (column.tolist() for column in step.decodes)
    chunks = [Chunk(index, at, at + 1, [token], 1) for index, at, token in zip(indexes, places, tokens, strict=True)]
    states = [StateSlots(slot, {0: slot}) for slot in slots if is_recurrent]
    return replace(step, decodes=None, chunks=[*chunks, *step.chunks], states=[*states, *step.states])


class Witness:
    """A constraint whose mask is the answer that it has seen, so that the ranks can tell a stale one."""

    is_slow = False

    def __init__(self):
        self.answer = []

    def allowed(self):
        return bytes([0xFF, *self.answer])

    def advance(self, token):
        self.answer.append(token)

    def rollback(self, tokens):
        del self.answer[-tokens:]


class SimulatedRanks:
    def __init__(self, capacity):
        self.capacity = capacity
        model = SimpleNamespace(
            positions=lambda _, count: np.zeros((3, count)),
            position_offset=lambda length: offset_of(length, capacity.short_context),
        )
        self.requests = RequestTable(model, capacity, torch.device("cpu"))
        self.steps = []
        self._pages, self._states, self._last_samples = {}, {}, {}
        self._step_tables = {
            kind: StepTables(tables, capacity.step_chunks) for kind, tables in self.requests.page_tables.items()
        }
        self._results = deque()
        self._awaiting_masks = None
        self.masks_checked = 0
        self._luck = random.Random(0)

    def submit(self, step):
        if self._awaiting_masks:
            (chunks, result), self._awaiting_masks = self._awaiting_masks, None
            assert step == Step(masks=step.masks)
            self._check_masks(chunks, step.masks)
            self._results.append(result)
            return
        step = as_chunks(step, RECURRENT in self.capacity.cache)
        self.steps.append(step)
        self.requests.take_news(step)
        self.requests.read_chunks(step.chunks)
        self._check_size(step.chunks)
        assert len({chunk.request_index for chunk in step.chunks}) == len(step.chunks)
        contexts = [self._context(chunk) for chunk in step.chunks]
        for kind in self.capacity.pages:
            self._attend(kind, step.chunks, contexts)
        self._recur(step, contexts)
        sampled = []
        for chunk, context in zip(step.chunks, contexts, strict=True):
            sampled += [prefix % VOCABULARY for prefix in context[chunk.end - chunk.samples :]]
            if chunk.samples:
                self._last_samples[chunk.request_index] = sampled[-1]
        self._check_masks(step.chunks, step.masks)
        if step.awaits_masks:
            self._awaiting_masks = step.chunks, StepResult(tokens=sampled)
        self._results.append(StepResult(tokens=[] if step.awaits_masks else sampled))

    def result(self):
        return self._results.popleft()

    def call(self, method, step, length):
        self.steps.append(step)
        self.requests.take_news(step)
        self.requests.read_chunks(step.chunks)
        drafts = []
        for chunk in step.chunks:
            prefix, guesses = self._context(chunk)[-1], []
            for _ in range(length):
                guesses.append(prefix % VOCABULARY if self._luck.random() < 0.7 else 0)
                prefix = extend(prefix, guesses[-1])
            drafts.append(guesses)
        return [drafts]

    def _check_masks(self, chunks, masks):
        for chunk in chunks:
            request = self.requests.running[chunk.request_index]
            if chunk.request_index in masks:
                ends = range(chunk.end - chunk.samples + 1, chunk.end + 1)
                answers = [request.tokens[request.prompt_length : end] for end in ends]
                assert [list(mask[1:]) for mask in masks[chunk.request_index]] == answers
                self.masks_checked += len(answers)

    def _check_size(self, chunks):
        """Only a whole image may overfill a step, and each of its rows is told of all those after it."""
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        shown = shown_images(chunks, self.requests) if self.capacity.image_tokens else []
        assert rows <= (self.capacity.most_rows if shown else self.capacity.step_tokens)
        if not shown:
            return
        ahead = []
        for chunk in chunks:
            images = self.requests.running[chunk.request_index].images
            spans = [range(image.start, image.start + image.length) for image in images]
            for position in range(chunk.start, chunk.end):
                ahead.append(next((span[-1] - position for span in spans if position in span), 0))
        assert tokens_ahead(shown, rows).tolist() == ahead

    def _context(self, chunk):
        assert chunk.start < chunk.end <= self.capacity.max_model_len
        request = self.requests.running[chunk.request_index]
        assert request.position_offset or not 0 < self.capacity.short_context < chunk.end
        tokens = request.tokens
        if tokens[chunk.start] == PENDING_TOKEN:
            tokens[chunk.start] = self._last_samples[chunk.request_index]
        return prefixes(tokens[: chunk.end], request.images, request.position_offset)

    def _attend(self, kind, chunks, contexts):
        """As a layer does: store all rows' keys, and then read."""
        indexes = [chunk.request_index for chunk in chunks]
        if indexes:
            self._step_tables[kind].gather_on_cpu(np.array(indexes))
        tables = dict(zip(indexes, self._step_tables[kind].tensor[: len(chunks)].tolist(), strict=True))

        def slot(chunk, position):
            block = tables[chunk.request_index][position // BLOCK_SIZE]
            assert block < self.capacity.cache[kind]
            return kind, block, position % BLOCK_SIZE

        stores = [
            (slot(chunk, position), context[position])
            for chunk, context in zip(chunks, contexts, strict=True)
            for position in range(chunk.start, chunk.end)
        ]
        assert len(dict(stores)) == len(stores), "two rows share a slot"
        self._pages.update(stores)
        for chunk, context in zip(chunks, contexts, strict=True):
            oldest = max(chunk.start - kind.window + 1, 0) if kind.window else 0
            assert [self._pages[slot(chunk, position)] for position in range(oldest, chunk.end)] == context[oldest:]

    def _recur(self, step, contexts):
        """Chunks run side by side, so none may write what another reads or writes."""
        writers = {}
        for number, slots in enumerate(step.states):
            assert len(set(slots.writes.values())) == len(slots.writes)
            for slot in slots.writes.values():
                assert writers.setdefault(slot, number) == number
        for number, (slots, chunk, context) in enumerate(zip(step.states, step.chunks, contexts, strict=False)):
            assert writers.get(slots.read, number) == number
            assert self._states[slots.read] == context[chunk.start - 1] if chunk.start else slots.read == -1
            self._states.update({slot: context[chunk.start + row] for row, slot in slots.writes.items()})


class Simulation:
    """The real leader over simulated ranks."""

    def __init__(
        self,
        mode="plain",
        *,
        cache=None,
        requests=8,
        step_tokens=64,
        longest=96,
        image_tokens=0,
        short_context=0,
        **policy,
    ):
        capacity = Capacity(
            cache=cache or {FULL: 64},
            max_requests=min(requests, step_tokens),
            step_chunks=step_tokens,
            step_tokens=step_tokens,
            max_model_len=longest,
            draft_tokens=DRAFTS if mode in ("ngram", "draft_model") else 0,
            image_tokens=image_tokens,
            short_context=short_context,
        )
        self.stats = EngineStats(BLOCK_SIZE, sum(capacity.pages.values()))
        self.ranks = SimulatedRanks(capacity)
        self.cache = CacheManager(capacity, prefix_caching=policy.pop("prefix_caching", True))
        stages = 3 if mode == "pipeline" else 1
        self.scheduler = Scheduler(
            capacity,
            self.cache,
            self.stats,
            policy.pop("work", FREE),
            micro_batches=stages,
            runs_ahead=mode == "ahead",
            **policy,
        )
        speculator = None
        if capacity.draft_tokens:
            config, costs = Speculation(mode, DRAFTS, prompt_lookup_min=1), StepCosts([1, 64], [1.0, 1.0], [0.0, 0.0])
            speculator = Speculator(config, self.ranks, self.scheduler, self.stats, costs)
        depth = 2 if mode == "ahead" else stages
        self.core = EngineCore(self.ranks, self.scheduler, self.stats, depth=depth, speculator=speculator)
        self.clients = {}
        self.finished = []  # in order

    def send(self, prompt, max_tokens, stops=(), constraint=None, prompt_logprobs=None, **fields):
        sampling = Sampling(max_tokens=max_tokens, stop_token_ids=frozenset(stops), prompt_logprobs=prompt_logprobs)
        request = Request(prompt=prompt, sampling=sampling, **fields)
        client = SimpleNamespace(request=request, tokens=[], finished=False, cached_tokens=None, error=None)
        self.clients[request.id] = client
        self.core.add(request, constraint)
        return client

    def turn(self, times=1):
        for _ in range(times):
            self.core.turn(self.deliver)
            self.core.flush(self.deliver)
            self.cache.audit(self.scheduler.running)

    def drain(self):
        for _ in range(20_000):
            if not self.core.busy:
                return
            self.turn()
        raise AssertionError("the engine is stuck")

    def truth(self, client):
        return true_answer(client.request, self.core.max_model_len, self.scheduler.capacity.short_context)

    def is_right(self, client):
        return client.finished and client.tokens == self.truth(client)

    def rows(self):
        return [[chunk.end - chunk.start for chunk in step.chunks] for step in self.ranks.steps if step.chunks]

    def deliver(self, outputs):
        for output in one_by_one(outputs):
            client = self.clients[output.request_id]
            assert not client.finished
            client.tokens += output.token_ids
            client.error = output.error
            if client.cached_tokens is None:
                client.cached_tokens = output.cached_tokens
            if output.finish_reason:
                client.finished = True
                self.finished.append(client.request)
