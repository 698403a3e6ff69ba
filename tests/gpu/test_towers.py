"""A quantized tower, and a prompt that holds its picture, through `Engine` on the Triton kernels."""

import pytest
import torch

from quantserve import Engine
from tests.support.fixtures import mean_kl

pytest.importorskip("transformers", reason="transformers writes this checkpoint and gives its truth")
from tests.support.seeing_models import answer, quantized, save_seeing_model, with_images
from tests.support.tiny_models import noise_image

SMALL = {"max_num_seqs": 1, "max_model_len": 32, "kv_cache_memory_bytes": 2**20, "verify": False}


def test_gemma3(tmp_path, device):
    """Its picture's tokens see each other, and its positions have one axis."""
    source = save_seeing_model(tmp_path / "source", "gemma3", num_hidden_layers=1, layer_types=["sliding_attention"])
    seeing, pictures = quantized(source, tmp_path), [noise_image(60, 40)]
    with Engine(str(tmp_path), device=device.type, kernels="triton", **SMALL) as engine:
        tokens, images = with_images(engine._replica.plan.vision.images, pictures)
        [output] = answer(engine._replica.engine, tokens, images, max_tokens=1, wants_distributions=True)
        assert engine._replica.engine.stats.kernel_fallbacks == 0
    assert mean_kl(seeing.logprobs(tokens, pictures), torch.from_numpy(output.distributions)) <= 0.01
