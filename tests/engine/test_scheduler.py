"""The scheduler against simulated ranks, whose answers are right only if every cached slot is."""

import random
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.engine.blocks import BLOCK_SIZE, blocks_for
from quantserve.engine.core import EngineCore
from quantserve.engine.messages import EngineStats, Image, Request
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.speculation import Speculator, StepCosts
from quantserve.engine.step import Capacity, StepResult
from quantserve.options import Speculation
from quantserve.sampling import Sampling

LONGEST = 96
STOP = 6


def next_token(context):
    return hash(tuple(context)) % 7


def true_answer(prompt, sampling):
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + sampling.max_tokens, LONGEST):
        tokens.append(next_token(tokens))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


class Pages:
    """A slot remembers the whole prefix that it was computed from, as keys and values do."""

    def __init__(self):
        self.slots = {}

    def extend(self, blocks, start, tokens):
        def slot(position):
            return blocks[position // BLOCK_SIZE], position % BLOCK_SIZE

        context = self.slots[slot(start - 1)] if start else ()
        assert len(context) == start
        assert all(self.slots[slot(position)] == context[: position + 1] for position in range(start))
        for position, token in enumerate(tokens, start):
            context = self.slots[slot(position)] = (*context, token)
        return context


class SimulatedRanks:
    def __init__(self, capacity):
        self.capacity = capacity
        self.pages, self.draft_pages = Pages(), Pages()
        self.last_samples = {}
        self.results = deque()
        self.steps = []
        self.luck = random.Random(0)

    def submit(self, step):
        assert sum(work.rows for work in step) <= self.capacity.step_tokens
        assert len({work.seat for work in step}) == len(step) <= self.capacity.seats
        self.steps.append([work.rows for work in step])
        sampled = []
        for work in step:
            context = self.pages.extend(work.blocks, work.start, work.tokens or [self.last_samples[work.seat]])
            sampled += [next_token(context[: len(context) - back]) for back in reversed(range(work.samples))]
            if work.samples:
                self.last_samples[work.seat] = sampled[-1]
        self.results.append(StepResult(sampled))

    def result(self):
        return self.results.popleft()

    def call(self, method, works, length):
        drafts = []
        for work in works:
            context = self.draft_pages.extend(work.blocks, work.start, work.tokens)
            guess = [*context]
            for _ in range(length):
                guess.append(next_token(guess) if self.luck.random() < 0.7 else 0)
            self.draft_pages.extend(work.blocks, len(context), guess[len(context) : -1])
            drafts.append(guess[len(context) :])
        return [drafts]


def make_core(mode="plain", *, blocks=64, seats=8, step_tokens=64, prefix_caching=True):
    capacity = Capacity(blocks, seats, seats, step_tokens, LONGEST, 3)
    stats, ranks = EngineStats(BLOCK_SIZE, blocks), SimulatedRanks(capacity)
    stages = 3 if mode == "pipeline" else 1
    scheduler = Scheduler(capacity, stats, prefix_caching=prefix_caching, stages=stages, runs_ahead=mode == "ahead")
    speculator = None
    if mode in ("ngram", "draft_model"):
        costs = StepCosts([1, 64], [1.0, 1.0], [0.0, 0.0])
        speculator = Speculator(Speculation(mode, 3, prompt_lookup_min=1), ranks, scheduler, stats, costs)
    return EngineCore(ranks, scheduler, stats, stages + (mode == "ahead"), speculator)


OUTPUTS = {}


def publish(outputs):
    for output in outputs:
        OUTPUTS[output.request_id].append(output)


class Client:
    def __init__(self, core, prompt, max_tokens, stops=(), images=()):
        self.outputs = []
        sampling = Sampling(max_tokens, stop_token_ids=frozenset(stops))
        self.request = Request(prompt=prompt, sampling=sampling, images=images)
        OUTPUTS[self.request.id] = self.outputs
        core.add(self.request)

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.token_ids]

    @property
    def finished(self):
        return bool(self.outputs and self.outputs[-1].finish_reason)


def drain(core):
    for _ in range(20_000):
        if not core.busy:
            return
        core.turn(publish)
    raise AssertionError("the engine is stuck")


ARRIVALS = st.tuples(
    st.integers(0, 1),  # which of two prefixes the prompt repeats
    st.integers(1, 70),
    st.integers(0, 60),
    st.booleans(),
    st.integers(0, 6),  # turns until the next arrival
    st.none() | st.integers(0, 20),  # which earlier request then leaves
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["plain", "ahead", "pipeline", "ngram", "draft_model"]),
    st.integers(blocks_for(LONGEST), 20),
    st.integers(1, 6),
    st.integers(1, 48),
    st.booleans(),
    st.lists(ARRIVALS, min_size=1, max_size=12),
)
def test_every_answer_is_right_and_nothing_leaks(mode, blocks, seats, step_tokens, prefix_caching, arrivals):
    core = make_core(mode, blocks=blocks, seats=seats, step_tokens=step_tokens, prefix_caching=prefix_caching)
    clients, left = [], set()
    for family, length, max_tokens, stops, turns, leaver in arrivals:
        prompt = random.Random(family).choices(range(7), k=length)
        clients.append(Client(core, prompt, max_tokens, [STOP] * stops))
        for _ in range(turns):
            core.turn(publish)
            held = {block for sequence in core.scheduler.running for block in sequence.blocks}
            assert len(held) + core.scheduler.pool.available == blocks
        if leaver is not None and leaver < len(clients):
            core.cancel(clients[leaver].request.id)
            left.add(clients[leaver])
    drain(core)

    for client in clients:
        truth = true_answer(client.request.prompt, client.request.sampling)
        assert client.tokens == (truth[: len(client.tokens)] if client in left else truth)
        assert client.finished or client in left
    assert (core.stats.used_blocks, core.stats.running, core.stats.waiting) == (0, 0, 0)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["plain", "ahead", "pipeline", "ngram"]), st.integers(1, 60), st.integers(0, 1000))
def test_a_large_request_is_not_starved_by_endless_small_ones(mode, length, seed):
    core, luck = make_core(mode, blocks=blocks_for(LONGEST), step_tokens=16), random.Random(seed)
    for _ in range(3):
        Client(core, luck.choices(range(7), k=10), 20)
    large = Client(core, luck.choices(range(7), k=length), LONGEST)
    for _ in range(8 * LONGEST):
        Client(core, luck.choices(range(7), k=5), 20)
        core.turn(publish)
        if large.finished:
            break
    assert large.tokens == true_answer(large.request.prompt, large.request.sampling)


def test_streams_get_a_token_in_every_step_of_a_long_prefill():
    core = make_core(step_tokens=11)
    stream = Client(core, [1], 40)
    core.turn(publish)
    Client(core, [2] * 90, 1)
    for _ in range(9):
        core.turn(publish)
    assert core.ranks.steps[1:] == [[1, 10]] * 9
    assert len(stream.tokens) == 10


def test_pipeline_stages_get_different_micro_batches():
    core = make_core("pipeline")
    for first in range(6):
        Client(core, [first], 5)
    core.turn(publish)
    assert core.ranks.steps == [[1, 1]] * 3


def test_equal_prompts_share_blocks_from_their_first_step():
    core = make_core()
    first, second = Client(core, [3] * 40, 2), Client(core, [3] * 40, 2)
    drain(core)
    assert core.ranks.steps[0] == [40, 8]
    assert [client.outputs[0].cached_tokens for client in (first, second)] == [0, 32]


def test_the_prefix_cache_tells_images_apart():
    core, hits = make_core(), []
    for digest in (b"cat", b"dog", b"cat"):
        client = Client(core, [3] * 50, 1, images=[Image(start=20, length=16, grid=(4, 4), digest=digest, pixels=None)])
        drain(core)
        hits.append(client.outputs[0].cached_tokens)
    assert hits == [0, 16, 48]
