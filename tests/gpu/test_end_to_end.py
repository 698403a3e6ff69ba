"""Checkpoints through `Engine` on the Triton kernels, against the logits of each format's own library."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantserve import Engine, QuantServeError
from quantserve_kernels.cuda import TritonOps, vendor
from quantserve_kernels.cuda.methods import Methods
from quantserve_kernels.reference.ops import ReferenceOps
from tests.support.gpu_inputs import SCHEMES
from tests.support.gpu_model import llama_config, random_llama
from tests.support.streams import Streams
from tests.support.threaded_ranks import ThreadedRanks, plan_for

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tiny"
ON_GPU = torch.cuda.is_available()
FAMILIES = [
    "gptq-4bit-actorder",
    "autoround-w4",
    "autoround-w4-asym",
    "autoround-w2-asym",
    "awq-gemm",
    "bnb-nf4-straddle",
    "bnb-fp4",
    "ct-w8a8",
    "ct-mxfp4",
    "modelopt-nvfp4",
    "fp8-block",
]
EVERY = sorted(path.parent.name for path in FIXTURES.glob("*/expected.safetensors"))


def engine_for(name, **options):
    small = {"max_num_seqs": 4, "max_model_len": 64, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**20}
    device = "cuda" if ON_GPU else "cpu"
    return Engine(str(FIXTURES / name), device=device, kernels="triton", **small | {"verify": False} | options)


def truth_of(name):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    return expected["input_ids"][0].tolist(), expected["logits"].flatten(0, -2).log_softmax(-1)


def mean_kl(truth, logprobs):
    return float((truth.exp() * (truth - logprobs)).sum(-1).mean())


@pytest.fixture
def weights_only(monkeypatch):
    """Rounding activations to 8 bits is chaotic, so it is checked op by op instead."""
    monkeypatch.setattr("quantserve_kernels.cuda.vendor.takes_8_bit_activations", lambda gpu, weight: False)


@pytest.mark.parametrize("name", EVERY if ON_GPU else FAMILIES)
def test_prefill_and_decode(name, weights_only):
    """Steps take 23 tokens, so the last of the 24 is scored by a step of one row, as in decoding."""
    ids, truth = truth_of(name)
    with engine_for(name, max_num_batched_tokens=23) as engine:
        logprobs = engine.score(ids)
        assert engine._replica.engine.stats.kernel_fallbacks == 0
    assert mean_kl(truth, logprobs) <= 0.01
    assert mean_kl(truth[-1:], logprobs[-1:]) <= 0.01


@pytest.mark.parametrize("name", [*sorted(set(EVERY) - set(FAMILIES)), "../meta/qlora", "../meta/spinquant"])
def test_every_other_format_over_two_tokens(device, poisoned, name):
    ids, truth = truth_of(name)
    ranks = ThreadedRanks(plan_for(FIXTURES / name), TritonOps(device, torch.bfloat16))
    assert ranks.models[0].fallbacks == 0
    with device:
        assert mean_kl(truth[:2], ranks.head(ranks.hidden(ids, [2])).cpu()) <= 0.01


def test_8_bit_activations_cost_no_more_than_on_a_reference_that_rounds_alike(monkeypatch):
    candidates, pack, linear = Methods.candidates, ReferenceOps.pack, ReferenceOps.linear
    eight_bit, products = vendor.eight_bit, []

    def pack_with_scheme(ops, weight):
        packed = pack(ops, weight)
        packed.rounds_inputs = getattr(weight, "activations", None) is not None
        return packed

    def round_and_multiply(ops, x, weight, *rest, **named):
        scale = x.abs().amax(1, keepdim=True) / 127
        return linear(ops, (x / scale).round() * scale if weight.rounds_inputs else x, weight, *rest, **named)

    monkeypatch.setattr(vendor, "eight_bit", lambda *operands: products.append(eight_bit(*operands)))
    monkeypatch.setattr(Methods, "candidates", lambda *given: candidates(*given)[-1:])
    monkeypatch.setattr(ReferenceOps, "pack", pack_with_scheme)
    monkeypatch.setattr(ReferenceOps, "linear", round_and_multiply)
    ids, truth = truth_of("ct-w8a8")
    with engine_for("ct-w8a8") as engine:
        ours = mean_kl(truth, engine.score(ids))
    with Engine(str(FIXTURES / "ct-w8a8"), device="cpu", kernels="reference", verify=False) as engine:
        assert products and ours <= 2 * mean_kl(truth, engine.score(ids))


def assert_decodes_as_it_scores(engine, prompts, tokens):
    for prompt, answer in zip(
        prompts, engine.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True), strict=True
    ):
        logprobs = engine.score(prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
        assert len(answer.token_ids) == tokens
        assert (logprobs.amax(-1) - logprobs[range(tokens), answer.token_ids]).max() < 0.2  # near-ties may flip


def test_generating_in_float16():
    with engine_for("ct-w4a16", dtype="float16") as engine:
        assert_decodes_as_it_scores(engine, [[1, 17, 42]], 3)


def test_an_fp8_cache_costs_no_more_than_on_the_reference(weights_only):
    ids, truth = truth_of("modelopt-fp8-kv")
    with engine_for("modelopt-fp8-kv", kv_cache_dtype="fp8") as engine:
        ours = mean_kl(truth, engine.score(ids))
    settings = {"device": "cpu", "kernels": "reference", "kv_cache_dtype": "fp8", "verify": False}
    with Engine(str(FIXTURES / "modelopt-fp8-kv"), **settings) as engine:
        assert ours <= 2 * mean_kl(truth, engine.score(ids))


def test_a_recurrent_model(tmp_path):
    pytest.importorskip("transformers", reason="transformers writes this checkpoint and gives its truth")
    from tests.support.tiny_models import save_tiny_model

    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model, ids = save_tiny_model(tmp_path, "qwen3_5", **layers), list(range(3, 23))
    with engine_for(tmp_path, max_num_batched_tokens=19, language_model_only=True) as engine:
        assert mean_kl(model(torch.tensor([ids])).logits[0].log_softmax(-1), engine.score(ids)) <= 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_graphs_decode_exactly_as_eager_steps_do(ops, name):
    model = random_llama(llama_config(2, 1024, 2048, 8, 2, 1000), ops, SCHEMES[name])
    ops.prepare(16)
    answers = []
    for graphs in False, True:
        streams = Streams(model, ops, 4, 320, vocab_size=1000, graphs=graphs)
        for index in range(4):
            streams.launch([index], 0, tokens=range(index, index + 250))()
        answers.append([streams.launch(range(4 if at < 280 else 2), at)().tokens for at in range(250, 300)])
    assert answers[0] == answers[1]
    assert min(map(min, answers[0])) >= 0 and len({tokens[0] for tokens in answers[0]}) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"speculative_config": {"method": "ngram"}}])
def test_a_batch_with_a_profiled_cache(options):
    with engine_for("gptq-4bit", kv_cache_memory_bytes=None, **options) as engine:
        assert_decodes_as_it_scores(engine, [[1, 17, 42] * 6, [5], list(range(9, 30))], 30)


@pytest.mark.gpu
def test_verification_passes_and_catches_a_wrong_kernel(monkeypatch):
    engine_for("gptq-4bit", verify=True).close()
    monkeypatch.setattr(TritonOps, "activate", lambda ops, activation, x, times: x.sigmoid() * times)
    with pytest.raises(QuantServeError, match="diverges is layer 0"):
        engine_for("gptq-4bit", verify=True)


@pytest.mark.gpu
@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_gpus_over_nccl(layout):
    ids, truth = truth_of("gptq-4bit")
    with engine_for("gptq-4bit", distributed_executor_backend="mp", **{layout: 2}) as engine:
        assert mean_kl(truth, engine.score(ids)) <= 0.01
        assert_decodes_as_it_scores(engine, [ids, [5]], 20)
