"""With the reference kernels in float32, how a request is scheduled never changes its tokens."""

import random
from dataclasses import replace

import pytest
import torch

from quantserve import Engine, QuantServeError
from quantserve.replica import assemble
from tests.support.fixtures import EXACT, QUICK, layout
from tests.support.tiny_models import save_tiny_model

VOCABULARY = 24
PROMPTS = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (40, 3, 17, 33, 64, 16)]
DRAWN = {"temperature": 0.9, "top_p": 0.9, "top_k": 10, "seed": 7}
SETTINGS = [{"temperature": 0}, DRAWN | {"frequency_penalty": 0.7}]
MODELS = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},  # a full layer, then a window
    "qwen3_5": {},
}


def answers(engine, prompts=PROMPTS):
    return [
        [out.token_ids for out in engine.generate(prompts, max_tokens=24, ignore_eos=True, **settings)]
        for settings in SETTINGS
    ]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    # So few tokens that n-grams recur, and that random drafts are sometimes right.
    truth = save_tiny_model(folder, request.param, vocab_size=VOCABULARY, **MODELS[request.param])
    with Engine(folder, **EXACT, **QUICK, max_num_seqs=1, enable_prefix_caching=False) as engine:
        alone = answers(engine)
    for prompt, answer in zip(PROMPTS, alone[0], strict=True):
        assert truth(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer
    assert alone[0] != alone[1]
    return folder, alone


def run(model, **options):
    folder, alone = model
    with Engine(folder, **EXACT, **QUICK, **options) as engine:
        assert answers(engine) == alone
        return engine._replica.engine.stats


def test_in_a_batch_and_after_a_prefix_hit(model):
    assert run(model).prefix_hits > 0


def test_in_chunks(model):
    run(model, max_num_batched_tokens=7)


@pytest.fixture
def nine_blocks(monkeypatch):
    fit = assemble.fit_capacity

    def shrunk(*arguments):
        capacity = fit(*arguments)
        return replace(capacity, cache=capacity.cache | dict.fromkeys(capacity.pages, 9))

    monkeypatch.setattr(assemble, "fit_capacity", shrunk)


def test_after_preemption(model, nine_blocks):
    stats = run(model, max_model_len=128)
    assert stats.preemptions > 0


def test_after_preemption_with_drafts_accepted(model, nine_blocks):
    """The recomputation takes several chunks, which must hand on the state whichever slot was current before."""
    stats = run(model, max_model_len=128, max_num_batched_tokens=16, speculative_config={"model": model[0]})
    assert stats.preemptions > 0 < stats.accepted_tokens


def test_when_the_host_runs_a_step_ahead(model, nine_blocks, monkeypatch):
    monkeypatch.setattr(assemble, "runs_ahead", lambda *_: True)
    assert run(model, max_model_len=128, max_num_batched_tokens=32).preemptions > 0


def test_in_micro_batches(model):
    run(model, **layout(1, 2), max_num_batched_tokens=32)


@pytest.mark.parametrize(
    ("method", "ranks"), [("draft_model", 1), ("draft_model", 2), ("ngram", 1), ("mtp", 1), ("mtp", 2)]
)
def test_with_speculation(model, method, ranks):
    folder, _ = model
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "draft_model":
        config |= {"model": folder, "quantization": "int4"}
    elif method == "ngram":
        config |= {"prompt_lookup_min": 1}
    elif "qwen3_5" not in folder.name:
        with pytest.raises(QuantServeError, match="holds none"):
            run(model, speculative_config=config)
        return
    stats = run(model, speculative_config=config, max_num_batched_tokens=32, **layout(ranks, ranks))
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_a_model_that_drafts_for_itself_is_always_right(model):
    folder, alone = model
    with Engine(folder, **EXACT, **QUICK, speculative_config={"model": folder}) as engine:
        outputs = engine.generate(PROMPTS[:2], max_tokens=21, ignore_eos=True, temperature=0)
        assert [out.token_ids for out in outputs] == [answer[:21] for answer in alone[0][:2]]
        engine.generate(PROMPTS[:2], max_tokens=21, ignore_eos=True, **DRAWN)  # drafts are drawn with no penalty
        stats = engine._replica.engine.stats
    assert stats.accepted_tokens == stats.draft_tokens == 64
