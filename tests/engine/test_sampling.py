from collections import Counter

import pytest
import torch
import transformers as tf

from quantserve.engine.sampler import adjust, sampling_rows
from quantserve.engine.step import Work
from quantserve.sampling import Sampling
from quantserve_kernels.sampling import NO_TOKEN, sample

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 2


def draw(logits, count, **settings):
    works = [Work(0, [0], index % 50, [], Sampling(1, seed=index // 50, **settings), 1) for index in range(count)]
    return sample(logits.expand(count, -1), sampling_rows(works, torch.device("cpu")))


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
    adjust(logits, Work(0, [0], 0, [], Sampling(1), 1, masks=[bytes([1, 0, 0, 0, 0])]))
    assert draw(logits[0], 1, temperature=temperature, top_p=0.5).tolist() == [NO_TOKEN]


def test_penalties_count_the_drafts_before_each_row():
    sampling = Sampling(9, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={30: 2.0})
    logits = LOGITS.repeat(2, 1)
    adjust(logits, Work(0, [4, 5], 4, [], sampling, 2, history=([1, 2], [4, 3, 4])))
    for row, answer in zip(logits, ([4, 3, 4], [4, 3, 4, 5]), strict=True):
        truth = tf.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([[1, 2, *answer]]), LOGITS[None].clone())[0]
        for token in set(answer):
            truth[token] -= 0.5 + 0.25 * answer.count(token)
        truth[30] += 2
        torch.testing.assert_close(row, truth)
