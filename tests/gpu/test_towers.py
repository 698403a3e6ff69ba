"""A quantized tower, and a prompt that holds its picture, through `Engine` on the Triton kernels."""

import pytest
import torch

from quantserve import Engine
from tests.support.fixtures import mean_kl, median_kl

pytest.importorskip("transformers", reason="transformers writes this checkpoint and gives its truth")
from tests.support.seeing_models import answer, quantized, save_seeing_model, with_images
from tests.support.tiny_models import noise_image

SMALL = {"max_num_seqs": 1, "max_model_len": 96, "kv_cache_memory_bytes": 2**20, "verify": False}
# The interpreter is slow, so these have few layers.
_ONE_LAYER = {"num_hidden_layers": 1}
_QWEN = _ONE_LAYER | {"tower": {"depth": 1, "deepstack_visual_indexes": [0]}}
FAMILIES = {
    "gemma3": _ONE_LAYER | {"layer_types": ["sliding_attention"]},
    "gemma4": _ONE_LAYER | {"layer_types": ["full_attention"], "enable_moe_block": False, "tower": _ONE_LAYER},
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN | {"mlp_only_layers": []},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_against_transformers(tmp_path, device, kind):
    source = save_seeing_model(tmp_path / "source", kind, **FAMILIES[kind])
    seeing, pictures = quantized(source, tmp_path), [noise_image(60, 40)]
    with Engine(str(tmp_path), device=device.type, kernels="triton", **SMALL) as engine:
        tokens, images = with_images(engine._replica.plan.vision.images, pictures)
        [output] = answer(engine._replica.engine, tokens, images, max_tokens=1, wants_distributions=True)
        assert engine._replica.engine.stats.kernel_fallbacks == 0
    kl = median_kl if kind.endswith("moe") else mean_kl
    assert kl(seeing.logprobs(tokens, pictures), torch.from_numpy(output.distributions)) <= 0.01
