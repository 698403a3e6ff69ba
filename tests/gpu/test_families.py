"""Gemma, Phi, Mistral, gpt-oss, DeepSeek and Nemotron, quantized, on the Triton kernels."""

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from tests.support.fixtures import EXPERTS, expected, mean_kl, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for

pytest.importorskip("transformers", reason="transformers writes these checkpoints and gives their truth")
from tests.support.tiny_models import random_tokens, save_quantized_model, true_logprobs

# The interpreter is slow, so a model has just one layer of each kind, and few tokens pass its window or context.
NARROW = {"sliding_window": 3, "intermediate_size": 96}
SHORT = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 3}
GROWING = {"rope_parameters": SHORT | {"llama_4_scaling_beta": 0.5}, "num_hidden_layers": 1}
DENSE = {
    "gemma3_text": NARROW,
    "gemma4_edge": NARROW | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1},
    "ministral3": GROWING,
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp"], "intermediate_size": 96},
    "phi3": NARROW | {"num_hidden_layers": 1, "original_max_position_embeddings": 3},
}
WITH_EXPERTS = {"gemma4_moe": NARROW, "mistral4": GROWING | {"first_k_dense_replace": 0}, "nemotron3": {}}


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


@pytest.mark.parametrize("name", ["deepseekv3-fp8-block", "deepseekv3-fp8-block-fp32", "gptoss-mxfp4"])
def test_against_the_libraries_that_wrote_them(device, poisoned, name):
    ids, truth = expected(name, EXPERTS)
    assert median_kl(truth[:10], served(EXPERTS / name, device, ids[:10])) <= 0.01
