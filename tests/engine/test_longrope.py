"""LongRoPE: a sequence that outgrows its short context has other frequencies at all of its positions."""

import random

import pytest
import torch

from quantserve import Engine
from quantserve.engine.messages import Request
from quantserve.models.describe.caches import FULL
from quantserve.replica import assemble
from quantserve.replica.offline import run_requests
from quantserve.sampling import Sampling
from tests.support.fixtures import EXACT, QUICK
from tests.support.simulated_ranks import MODES, Simulation
from tests.support.tiny_models import save_tiny_model, true_logprobs

SHORT = 24
VOCABULARY = 16  # so few that n-grams recur
TEXT = random.Random(0).choices(range(VOCABULARY), k=200)
PROMPTS = [TEXT[:length] for length in (18, SHORT, SHORT + 1)]  # which share their first block
LENGTH = 11


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    return folder, save_tiny_model(folder, "phi3", vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def truths(phi):
    """Each prompt's greedy tokens and their log-probabilities, from a fresh forward pass for each."""
    answers = []
    for prompt in PROMPTS:
        tokens, logprobs = [], []
        for _ in range(LENGTH):
            logprob, token = true_logprobs(phi[1], prompt + tokens)[-1].max(0)
            tokens.append(token.item())
            logprobs.append(logprob.item())
        answers.append((tokens, pytest.approx(logprobs, abs=2e-3)))
    return answers


@pytest.fixture(scope="module")
def engine(phi):
    with Engine(phi[0], **EXACT, max_num_batched_tokens=10) as engine:  # which verifies itself across the boundary
        yield engine


def answers(engine, prompts=PROMPTS, **settings):
    outputs = engine.generate(prompts, max_tokens=LENGTH, temperature=0, ignore_eos=True, logprobs=0, **settings)
    return [(out.token_ids, [entry.logprob for entry in out.logprobs]) for out in outputs]


def test_choices_match_transformers_before_and_after_the_boundary(engine, truths):
    assert answers(engine, n=2) == [truth for truth in truths for _ in range(2)]
    stats = engine._replica.engine.stats
    assert stats.prefix_hits > 0 == stats.preemptions


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_a_prompt_is_scored_by_its_own_length(phi, engine, length):
    prompt = TEXT[:length]
    truth = true_logprobs(phi[1], prompt)
    torch.testing.assert_close(engine.score(prompt), truth, atol=2e-3, rtol=0)

    request = Request(prompt=prompt, sampling=Sampling(max_tokens=4, prompt_logprobs=0))
    (output,) = run_requests(engine._replica.engine, [request])
    chosen = truth[range(length - 1), prompt[1:]].tolist()
    assert [entry.chosen for entry in output.prompt_logprobs] == pytest.approx(chosen, abs=2e-3)


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_a_resumed_answer_counts_towards_the_length(engine, truths, length):
    (tokens, _), had = truths[0], length - len(PROMPTS[0])
    request = Request(prompt=PROMPTS[0], resumed=tokens[:had], sampling=Sampling(max_tokens=LENGTH, temperature=0))
    (output,) = run_requests(engine._replica.engine, [request])
    assert output.token_ids == tokens[had:]


def test_penalties_count_each_token_once_though_it_is_read_twice(phi, engine):
    ((tokens, _),) = answers(engine, PROMPTS[:1], frequency_penalty=0.4)
    for place, token in enumerate(tokens):
        counts = torch.tensor(tokens[:place], dtype=torch.int64).bincount(minlength=VOCABULARY)
        assert (true_logprobs(phi[1], PROMPTS[0] + tokens[:place])[-1] - 0.4 * counts).argmax() == token


def test_when_the_host_runs_a_step_ahead_of_recorded_steps(phi, truths, monkeypatch):
    monkeypatch.setattr(assemble, "runs_ahead", lambda *_: True)
    with Engine(phi[0], device="cpu", dtype="float32", **QUICK) as engine:
        assert answers(engine) == truths


def test_a_draft_model_has_its_own_boundary(phi, truths):
    with Engine(phi[0], **EXACT, **QUICK, speculative_config={"model": phi[0], "num_speculative_tokens": 2}) as engine:
        assert answers(engine) == truths
        stats = engine._replica.engine.stats
    assert stats.accepted_tokens == stats.draft_tokens > 0


@pytest.mark.parametrize("mode", MODES)
def test_choices_read_their_prompt_once_more_and_keep_their_places(mode):
    simulation = Simulation(mode, cache={FULL: 100}, requests=4, step_tokens=32, longest=200, short_context=100)
    choices = [simulation.send(TEXT[:97], 40) for _ in range(4)]
    while not all(choice.tokens for choice in choices):
        simulation.turn()
    latecomer = simulation.send([1], 1)
    while not simulation.finished:
        assert not latecomer.tokens
        simulation.turn()
    simulation.drain()
    assert all(map(simulation.is_right, [*choices, latecomer])) and not simulation.stats.preemptions
    starts = [chunk.start for step in simulation.ranks.steps for chunk in step.chunks if chunk.end > 1]
    assert starts.count(0) == 2


def test_short_sequences_share_with_short_ones_and_long_with_long():
    simulation, hits = Simulation(short_context=50), []
    for length in (40, 60, 50, 51):
        client = simulation.send(TEXT[:length], 1)
        simulation.drain()
        assert simulation.is_right(client)
        hits.append(client.cached_tokens)
    assert hits == [0, 0, 32, 48]
