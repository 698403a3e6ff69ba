from collections import Counter

import pytest
import torch
import transformers as tf

from quantserve.engine.step import PENDING_TOKEN, Chunk, NewRequest, Step
from quantserve.plan.capacity import Capacity
from quantserve.runner.last_samples import LastSamples
from quantserve.runner.read_back import ReadBack
from quantserve.runner.requests import RequestTable
from quantserve.runner.rows import Rows
from quantserve.runner.sampler import Sampler
from quantserve.sampling import Sampling
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.reference import ReferenceOps
from quantserve_kernels.sampling import NO_TOKEN

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 2
REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)


class LastStage:
    """A sampler whose requests all have one prompt."""

    def __init__(self, samplings, prompt, ops=REFERENCE):
        count = len(samplings)
        capacity = Capacity(cache={}, max_requests=count, step_chunks=count, step_tokens=count, max_model_len=64)
        self.requests = RequestTable(None, capacity, torch.device("cpu"))
        self.sampler = Sampler(ops, self.requests.running, count, len(LOGITS))
        self.admit(samplings, prompt)

    def admit(self, samplings, prompt):
        new = [
            NewRequest(id=index, tokens=prompt, prompt_length=len(prompt), sampling=sampling)
            for index, sampling in enumerate(samplings)
        ]
        self.requests.take_news(Step(new_requests=new, admitted={request.id: request.id for request in new}))
        for request in new:
            self.sampler.admit(request.id)

    def sample(self, logits, chunks, masks=()):
        rows = Rows.of(chunks, self.requests.read_chunks(chunks))
        self.read_back = ReadBack(logits.device, buffers={})
        return self.sampler.prepare(rows)(logits, masks, self.read_back)


def test_each_request_gets_its_own_rows_and_number_of_alternatives_before_any_bias():
    counts = [None, 3, 0, 20] * 8  # two rows each, which are more than are reported at once
    samplings = [Sampling(max_tokens=1, temperature=0, logprobs=count, logit_bias={7: 100}) for count in counts]
    logits = torch.randn(64, len(LOGITS), generator=torch.Generator().manual_seed(0))
    truth = logits.log_softmax(-1).view(32, 2, -1)
    stage = LastStage(samplings, [0, 0])
    stage.sample(logits, [Chunk(index, 0, 2, [], 2) for index in range(32)])
    result = stage.read_back.result
    assert list(result.logprobs) == [index for index, count in enumerate(counts) if count is not None]
    for index, entries in result.logprobs.items():
        for entry, row in zip(entries, truth[index], strict=True):
            values, ids = row.topk(counts[index])
            assert entry.top_ids == tuple(ids.tolist())
            assert [entry.chosen, *entry.top_logprobs] == pytest.approx([row[7].item(), *values.tolist()])


def draw(logits, count, **settings):
    """At 50 positions under each seed."""
    seeds = range(count // 50)
    stage = LastStage([Sampling(max_tokens=1, seed=seed, **settings) for seed in seeds], [0] * 50)
    return stage.sample(logits.repeat(count, 1), [Chunk(seed, 0, 50, [], 50) for seed in seeds])


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [tf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [tf.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [tf.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [tf.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2.0, "top_k": 12, "top_p": 0.8},
            [tf.TemperatureLogitsWarper(2.0), tf.TopKLogitsWarper(12), tf.TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(settings, warpers):
    truth = tf.LogitsProcessorList(warpers)(None, LOGITS[None].clone())[0].softmax(-1)
    counts = torch.bincount(draw(LOGITS, 20_000, **settings), minlength=len(LOGITS))
    assert not counts[truth == 0].any()
    assert ((counts - 20_000 * truth).abs() <= 4.5 * (20_000 * truth).sqrt() + 1).all()


@pytest.mark.parametrize("settings", [{"top_p": 0.0}, {"top_k": 1}, {"temperature": 1e-30}, {"min_p": 1.0}])
def test_extreme_settings_are_greedy(settings):
    assert Counter(draw(LOGITS, 100, **settings).tolist()) == {int(LOGITS.argmax()): 100}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_never_sampled_even_under_a_mask(bad, temperature):
    logits = LOGITS[None].clone()
    logits[0, 9] = bad
    stage = LastStage([Sampling(max_tokens=1, temperature=temperature, top_p=0.5, repetition_penalty=2)], [9])
    assert stage.sample(logits, [Chunk(0, 0, 1, [], 1)], masks={0: [bytes([1, 0, 0, 0, 0])]}).tolist() == [NO_TOKEN]


PENALIZED = Sampling(
    max_tokens=9, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={30: 2.0}
)


def penalized(prompt, answer):
    truth = tf.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + answer]), LOGITS[None].clone())[0]
    for token in set(answer):
        truth[token] -= 0.5 + 0.25 * answer.count(token)
    truth[30] += 2
    return truth


@pytest.mark.parametrize("ops", [REFERENCE, NativeOps(torch.float32, 1)], ids=["reference", "native"])
def test_penalties_count_accepted_drafts_and_forget_rejected_ones(ops):
    prompt = [1, 2, 1]
    stage = LastStage([Sampling(max_tokens=9), PENALIZED], prompt, ops)
    steps = [
        (Chunk(1, 0, 3, [], 1), [[]]),
        (Chunk(1, 3, 7, [4, 4, 2, 5], 4), [[4], [4, 4], [4, 4, 2], [4, 4, 2, 5]]),
        (Chunk(1, 5, 6, [7], 1), [[4, 4, 7]]),  # after only the first draft was accepted
    ]
    for chunk, answers in steps:
        logits = LOGITS.repeat(1 + len(answers), 1)
        stage.sample(logits, [Chunk(0, 0, 3, [], 1), chunk])
        torch.testing.assert_close(logits, torch.stack([LOGITS, *(penalized(prompt, each) for each in answers)]))


def test_a_seed_gives_the_tokens_that_it_gave_in_earlier_releases():
    assert draw(LOGITS, 100, temperature=2.0)[45:55].tolist() == [23, 39, 32, 23, 5, 26, 12, 1, 10, 23]


def test_a_request_inherits_no_counts_from_the_last_at_its_index():
    stage = LastStage([PENALIZED], [1, 2])
    stage.sample(LOGITS[None].clone(), [Chunk(0, 0, 4, [8, 8], 1)])
    stage.admit([PENALIZED], [5])
    logits = LOGITS[None].clone()
    stage.sample(logits, [Chunk(0, 0, 1, [], 1)])
    torch.testing.assert_close(logits[0], penalized([5], []))


def test_a_penalized_step_reads_no_earlier_token():
    class Watched(list):
        read = 0

        def __getitem__(self, part):
            found = super().__getitem__(part)
            self.read += len(found)
            return found

    stage = LastStage([PENALIZED], [1] * 100_000)
    stage.sample(LOGITS[None].clone(), [Chunk(0, 99_999, 100_000, [], 1)])
    tokens = stage.requests.running[0].tokens = Watched(stage.requests.running[0].tokens)
    stage.sample(LOGITS[None].clone(), [Chunk(0, 100_000, 100_001, [3], 1)])
    assert tokens.read == 0


def test_a_row_with_no_token_gives_the_step_ahead_one_that_exists():
    samples, following = LastSamples(2, torch.device("cpu")), torch.tensor([PENDING_TOKEN] * 2, dtype=torch.int32)
    samples.keep(torch.tensor([1, 0]), torch.tensor([NO_TOKEN, 7], dtype=torch.int32))
    samples.fill_in(torch.tensor([0, 1]), following)
    assert following.tolist() == [7, 0]
