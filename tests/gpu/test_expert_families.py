"""Each family of mixtures of experts through `Engine` on the Triton kernels, against transformers."""

import pytest

from quantserve import Engine
from tests.support.fixtures import median_kl

pytest.importorskip("transformers", reason="transformers writes these checkpoints and gives their truth")
from tests.support.tiny_models import EXPERT_FAMILIES, random_tokens, save_tiny_model, true_logprobs

SMALL = {"max_num_seqs": 2, "max_model_len": 16, "kv_cache_memory_bytes": 2**20, "language_model_only": True}
# The interpreter is slow, so a family has a second layer only if that is of another kind.
DEPTHS = {"glm4_moe": 2, "qwen3_5_moe": 2, "qwen3_next": 2}


@pytest.mark.parametrize("kind", EXPERT_FAMILIES)
def test_prefill_and_decode(tmp_path, device, kind):
    """Steps take six tokens, so the last of the seven is scored by a step of one row, as in decoding."""
    model, ids = save_tiny_model(tmp_path, kind, num_hidden_layers=DEPTHS.get(kind, 1)), random_tokens(7)
    options = {"device": device.type, "kernels": "triton", "max_num_batched_tokens": 6, "verify": False}
    with Engine(str(tmp_path), **options, **SMALL) as engine:
        logprobs = engine.score(ids)
        assert engine._replica.engine.stats.kernel_fallbacks == 0
    truth = true_logprobs(model, ids)
    assert median_kl(truth, logprobs) <= 0.01
    assert median_kl(truth[-1:], logprobs[-1:]) <= 0.01
