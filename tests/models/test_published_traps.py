"""What published checkpoints have, and the tiny models that transformers saves do not."""

import torch

from quantserve.formats import kv_scales
from tests.support.threaded_ranks import plan_for, reference_logprobs
from tests.support.tiny_models import edit_tensors, random_tokens, save_tiny_model, true_logprobs

TOKENS = random_tokens(24)


def assert_matches(plan, model):
    torch.testing.assert_close(reference_logprobs(plan, TOKENS), true_logprobs(model, TOKENS), atol=2e-3, rtol=0)


def test_the_caches_scales_may_lie_under_a_fused_projection(tmp_path):
    model, attention = save_tiny_model(tmp_path, "phi3"), "model.layers.0.self_attn"
    scales = {f"{attention}.qkv_proj.k_scale": torch.tensor(0.5), f"{attention}.qkv_proj.v_scale": torch.tensor(0.25)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    plan = plan_for(tmp_path)
    assert_matches(plan, model)
    assert kv_scales(plan.checkpoint, attention) == (0.5, 0.25)
