"""What published checkpoints have, and the tiny models that transformers saves do not."""

import json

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


def without_sharpening(model):
    """Mistral's own inference divides scores by the square root of the head size, and no more."""
    for module in model.modules():
        if hasattr(module, "qk_head_dim"):
            module.scaling = module.qk_head_dim**-0.5
    return model


def save_mistral4(folder, kind):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    wrapped = {"language_model": "mistral4"} if kind == "mistral3" else {}
    return save_tiny_model(folder, kind, rope_parameters=rope, **wrapped)


@pytest.mark.parametrize(("kind", "apply_scale"), [("mistral3", False), ("mistral4", True)])
def test_mistral_4_scales_its_scores_as_its_params_json_says(tmp_path, kind, apply_scale):
    model = save_mistral4(tmp_path, kind)
    (tmp_path / "params.json").write_text(json.dumps({"yarn": {"factor": 128, "apply_scale": apply_scale}}))
    plan = plan_for(tmp_path, language_model_only=True)
    assert plan.warnings == []
    assert_matches(plan, model if apply_scale else without_sharpening(model))


def test_without_params_json_mistral_4_follows_transformers_and_says_how_not_to(tmp_path):
    model = save_mistral4(tmp_path, "mistral3")
    plan = plan_for(tmp_path, language_model_only=True)
    assert_matches(plan, model)
    [warning] = plan.warnings
    assert "2.21" in warning.message
    overrides = json.loads(warning.message.split("'")[-2])
    plan = plan_for(tmp_path, language_model_only=True, hf_overrides=overrides)
    assert plan.warnings == []
    assert_matches(plan, without_sharpening(model))
