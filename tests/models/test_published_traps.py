"""What published checkpoints have, and the tiny models that transformers saves do not."""

import pytest
import torch

from quantserve.formats import kv_scales
from tests.support.threaded_ranks import plan_for, reference_logprobs
from tests.support.tiny_models import edit_config, edit_tensors, random_tokens, save_tiny_model, true_logprobs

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


@pytest.mark.parametrize(
    ("limit", "served"), [([0.0, 1e308], True), ([0.0, 100.0], False), ([0.001, 1e308], False), ("none", False)]
)
def test_a_limit_on_mambas_step_is_served_if_no_float32_reaches_it(tmp_path, limit, served):
    save_tiny_model(tmp_path, "nemotron_h")
    edit_config(tmp_path, time_step_limit=limit)
    assert ["time_step_limit" in problem.message for problem in plan_for(tmp_path).problems] == [True] * (not served)
