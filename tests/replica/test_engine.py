"""The Python API."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import quantserve
from quantserve import Engine, QuantServeError
from quantserve.engine.messages import Request
from quantserve.replica.offline import run_requests
from quantserve.sampling import Sampling
from tests.support.checkpoints import editing_tensors
from tests.support.fixtures import EXACT, QUICK, SMOL, TINY, expected
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def tiny():
    with Engine(TINY / "base", **EXACT, max_num_batched_tokens=10) as engine:
        yield engine


def test_the_public_names():
    assert quantserve.__all__ == ["Engine", "QuantServeError"]


def test_text_prompts_and_stop_strings():
    with Engine(SMOL, quantization="int4", verify=False, max_model_len=256, max_num_seqs=4) as engine:
        prompt = "The days of the week are Monday, Tuesday, Wednesday,"
        (whole,) = engine.generate([prompt], max_tokens=8, temperature=0)
        (cut,) = engine.generate(prompt, max_tokens=8, temperature=0, stop="day, F")
    assert whole.text.startswith(" Thursday, Friday")
    assert (len(whole.token_ids), whole.finish_reason) == (8, "length")
    assert (cut.text, cut.finish_reason) == (" Thurs", "stop")


def test_an_answer_ends_with_the_context(tiny):
    (out,) = tiny.generate([[5] * 250], max_tokens=100, ignore_eos=True)
    assert (len(out.token_ids), out.finish_reason, out.text) == (6, "length", "")
    assert tiny.score([5] * 256).shape == (256, 256)


def test_a_seed_repeats_and_no_seed_does_not(tiny):
    def sample(**settings):
        return [out.token_ids for out in tiny.generate([[1, 2]] * 2, temperature=2, ignore_eos=True, **settings)]

    assert sample(seed=1) == sample(seed=1) != sample(seed=-1)
    assert len({tuple(ids) for ids in sample()}) == 2


@pytest.mark.parametrize("prompts", [[4, 5], torch.tensor([4, 5]), torch.tensor([[4, 5]]).numpy(), iter([(4, 5)])])
def test_prompts_may_come_in_any_container(tiny, prompts):
    assert tiny.generate(prompts, temperature=0) == tiny.generate([[4, 5]], temperature=0)


def test_generate_takes_the_servers_sampling_parameters(tiny, monkeypatch):
    engine, requests = tiny._replica.engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, outbox: (requests.append(request), submit(request, outbox)))
    same = {"temperature": 5, "top_k": 9, "min_p": 0.1, "presence_penalty": 1, "repetition_penalty": 1.5, "seed": 3}
    outs = tiny.generate([[1], [2]], n=2, priority=-1, logit_bias={7: 100}, stop_token_ids=[7], logprobs=2, **same)
    assert {name: getattr(requests[0].sampling, name) for name in same} == same
    assert [(each.prompt, each.sampling.choice, each.priority) for each in requests] == [
        (prompt, choice, -1) for prompt in ([1], [2]) for choice in (0, 1)
    ]
    assert [(out.token_ids, out.finish_reason) for out in outs] == [([7], "stop")] * 4
    truth = tiny.score([1])[0]
    (scored,) = outs[0].logprobs
    assert scored.logprob == pytest.approx(truth[7].item(), abs=2e-3)
    assert [each.token_id for each in scored.top] == truth.topk(2).indices.tolist()


def test_counts_and_seeds_may_be_of_any_size(tiny):
    assert tiny.generate([5] * 254, max_tokens=2**63, top_k=2**40, seed=2**64 - 1)[0].token_ids


def test_flags_without_effect_are_keywords_too(capsys):
    drafts = {"method": "ngram", "draft_tensor_parallel_size": 1}
    Engine(TINY / "base", **QUICK, trust_remote_code=True, compilation_config=3, speculative_config=drafts).close()
    assert capsys.readouterr().err.count("has no effect") == 2


def test_threads_share_an_engine(tiny):
    ids, truth = expected("base")
    with ThreadPoolExecutor(8) as pool:
        for length, scores in enumerate(pool.map(tiny.score, [ids[:n] for n in range(1, 25)]), 1):
            assert scores.dtype == torch.float32
            assert (scores - truth[:length]).abs().max() < 2e-3


def test_prompt_logprobs_span_chunks(tiny):
    ids, truth = expected("base")
    (out,) = run_requests(tiny._replica.engine, [Request(prompt=ids, sampling=Sampling(2, prompt_logprobs=2))])
    assert [entry.chosen for entry in out.prompt_logprobs] == pytest.approx(truth[range(23), ids[1:]], abs=2e-3)
    assert [entry.top[0][0] for entry in out.prompt_logprobs] == truth[:23].argmax(1).tolist()


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([1] * 256, {}, "maximum context length is 256"),
        ([256], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "token ids"),
        ("Hello", {}, "no tokenizer"),
        ([1], {"stop": "x"}, "need a tokenizer"),
        ([1], {"stop": 5}, "stop must be text"),
        (None, {}, "token ids"),
        ([1], {"temperature": -1}, "temperature must be at least 0"),
        ([1], {"top_p": float("nan")}, "top_p must be a number"),
        ([1], {"min_p": 2}, "min_p must be at most 1"),
        ([1], {"priority": 0.5}, "priority must be a whole number"),
        ([1], {"logit_bias": {256: 1}}, "outside the vocabulary"),
        ([1], {"stop_token_ids": "x"}, "list of token ids"),
        ([1], {"temprature": 0}, "no parameter temprature"),
        ([1], {"max_tokens": 0}, "max_tokens must be at least 1"),
    ],
)
def test_a_bad_request_is_named_and_the_engine_goes_on(tiny, prompt, settings, message):
    with pytest.raises(QuantServeError, match=message):
        tiny.generate([[1, 2], prompt], **settings)
    assert tiny.generate([[1]], max_tokens=1)[0].token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_paralel_size": 2}, "Did you mean tensor_parallel_size?"),
        ({"tensor_parallel_size": "2"}, "must be a whole number"),
        ({"dtype": "int3"}, "must be one of auto, float32"),
        ({"kv_cache_memory_bytes": "1k", "max_model_len": 256}, "Lower --max-model-len"),
        ({"kv_cache_memory_bytes": "900Ti"}, "left beside its weights"),
        ({"speculative_config": {"method": "guess"}}, '"method" in --speculative-config must be one of'),
        ({"speculative_config": "{"}, "must be a JSON object"),
        ({"verify_checks": [{"prompt": "x"}]}, 'give each check "contains"'),
        ({"tensor_parallel_size": 2, "ray_address": "nonsense"}, "HOST:PORT"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(QuantServeError, match=re.escape(message)):
        Engine(TINY / "base", **options)


def test_a_closed_engine_says_so():
    engine = Engine(TINY / "base", **QUICK)
    engine.close()
    engine.close()
    with pytest.raises(QuantServeError, match="shut down"):
        engine.score([1])


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path, kernels):
    save_tiny_model(tmp_path, "llama")
    with editing_tensors(tmp_path) as tensors:
        tensors["model.embed_tokens.weight"][9] = torch.nan
    with Engine(tmp_path, kernels=kernels, **QUICK, max_num_seqs=1, max_model_len=32) as engine:
        before = engine.generate([[3]], max_tokens=4, temperature=0)
        with pytest.raises(QuantServeError, match="not finite"):
            engine.generate([[9] * 12])
        assert engine._replica.engine.stats.nonfinite_logits == 1
        # This one is given the block that still holds those NaNs.
        assert engine.generate([[3]], max_tokens=4, temperature=0) == before
