"""The families that no other file here runs, on the Triton kernels."""

import pytest
import torch

from quantserve import Engine
from quantserve_kernels.cuda import TritonOps
from tests.support.fixtures import EXPERTS, GGUF_FAMILIES, expected, mean_kl, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for

pytest.importorskip("transformers", reason="transformers writes these checkpoints and gives their truth")
from tests.support.deepseek_fp8 import save_deepseek_fp8
from tests.support.tiny_models import random_tokens, save_quantized_model, true_logprobs

# The interpreter is slow, so a model has just one layer of each kind, and few tokens pass its window or context.
NARROW = {"sliding_window": 3, "intermediate_size": 96}
SHORT = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 3}
GROWING = {"rope_parameters": SHORT | {"llama_4_scaling_beta": 0.5}, "num_hidden_layers": 1}
ONE_LAYER = {"num_hidden_layers": 1, "intermediate_size": 96}
DENSE = {
    "gemma3_text": NARROW,
    "gemma4_edge": NARROW | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1},
    "ministral3": GROWING,
    "mistral3": GROWING,
    **dict.fromkeys(["granite", "mistral", "qwen2", "qwen3"], ONE_LAYER),
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp"], "intermediate_size": 96},
    "phi3": NARROW | {"num_hidden_layers": 1, "original_max_position_embeddings": 3},
}
WITH_EXPERTS = {
    "gemma4_moe": NARROW,
    "kimi_k25": ONE_LAYER,
    "mistral4": GROWING | {"first_k_dense_replace": 0},
    "nemotron3": {},
}


def served(folder, device, ids):
    """A prefill, and then a step of decoding."""
    ranks = ThreadedRanks(plan_for(folder), TritonOps(device, torch.bfloat16))
    assert ranks.models[0].fallbacks == 0
    with device:
        return ranks.head(ranks.hidden(ids, [len(ids) - 1, len(ids)])).cpu()


@pytest.mark.parametrize("kind", DENSE | WITH_EXPERTS)
def test_against_transformers(tmp_path, device, poisoned, kind):
    model, ids = save_quantized_model(tmp_path, kind, **(DENSE | WITH_EXPERTS)[kind]), random_tokens(7)
    kl = mean_kl if kind in DENSE else median_kl
    assert kl(true_logprobs(model, ids), served(tmp_path, device, ids)) <= 0.01


@pytest.mark.parametrize("name", ["deepseekv3-fp8-block", "gptoss-mxfp4"])
def test_against_the_libraries_that_wrote_them(device, poisoned, name):
    ids, truth = expected(name, EXPERTS)
    assert median_kl(truth[:10], served(EXPERTS / name, device, ids[:10])) <= 0.01


def test_deepseek_with_the_published_types(tmp_path, device, poisoned):
    model, ids = save_deepseek_fp8(tmp_path), random_tokens(5)
    assert median_kl(true_logprobs(model, ids), served(tmp_path, device, ids)) <= 0.01


@pytest.mark.parametrize("folder", [EXPERTS / "qwen35moe-ct-w4a16", GGUF_FAMILIES / "qwen2.5-vl"], ids=lambda p: p.name)
def test_over_three_tokens(device, poisoned, folder):
    ids, truth = expected(folder.name, folder.parent)
    assert median_kl(truth[:3], served(min(folder.glob("*.gguf"), default=folder), device, ids[:3])) <= 0.01


def test_no_gguf_family_falls_back(device):
    ops = TritonOps(device, torch.bfloat16)
    for folder in GGUF_FAMILIES.iterdir():
        assert ThreadedRanks(plan_for(min(folder.glob("*.gguf"))), ops).models[0].fallbacks == 0, folder.name


@pytest.mark.gpu
@pytest.mark.parametrize("folder", sorted(GGUF_FAMILIES.iterdir()), ids=lambda folder: folder.name)
def test_every_gguf_family(device, poisoned, folder):
    """The interpreter would take a minute for what the tests above cover: each family, and each type of block."""
    ids, truth = expected(folder.name, GGUF_FAMILIES)
    assert median_kl(truth, served(min(folder.glob("*.gguf")), device, ids)) <= 0.01


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_an_encoder_takes_a_short_text_and_a_long_one(tmp_path, device, kind):
    library = pytest.importorskip("sentence_transformers", reason="it gives the truth")
    from tests.support.pooling import add_modules, save_encoder

    save_encoder(tmp_path, kind)
    add_modules(tmp_path, "Pooling", "Normalize", pooling={"pooling_mode_mean_tokens": True})
    texts, truth = ["Paris", "how is the weather now"], library.SentenceTransformer(str(tmp_path), device="cpu")
    with Engine(tmp_path, device=device.type, kernels="triton", verify=False, kv_cache_memory_bytes=2**20) as engine:
        found = engine.embed(texts)
        assert engine._replica.engine.stats.kernel_fallbacks == 0
    assert (found * truth.encode(texts, convert_to_tensor=True)).sum(1).min() > 0.999
