"""Configs that one changed field does not reach, and those that must be served and not just refused."""

import pytest
import torch
import transformers as tf

from tests.support.checkpoints import editing_json, editing_tensors
from tests.support.threaded_ranks import plan_for, reference_logprobs
from tests.support.tiny_models import EXPERT_FAMILIES, edit_config, random_tokens, save_tiny_model, true_logprobs

TOKENS = random_tokens(24)
YARN = {"rope_type": "yarn", "factor": 4.0}


def assert_served_as_in_transformers(folder, auto_class=tf.AutoModelForCausalLM):
    truth = true_logprobs(auto_class.from_pretrained(folder).requires_grad_(False), TOKENS)
    torch.testing.assert_close(reference_logprobs(plan_for(folder), TOKENS), truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "sliding_window": 8},
        {"model_type": "mistral", "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
        {"architectures": ["MistralForCausalLM"], "sliding_window": 8},
        {"is_causal": True, "pretraining_tp": 2, "rope_interleaved": False, "unsloth_fixed": True},
        {"rope_scaling": YARN},
        {"rope_scaling": {}, "rope_theta": 50.0},
        {"tie_word_embeddings": True},
    ],
)
def test_these_are_served(tmp_path, changes):
    save_tiny_model(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    assert_served_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"sliding_window": 8, "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"rope_scaling": YARN}, "rope_scaling"),
        ({"mlp_bias": False}, "mlp_bias"),
    ],
)
def test_a_refusal_names_the_key(tmp_path, changes, named):
    save_tiny_model(tmp_path, "llama", mlp_bias=True, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    edit_config(tmp_path, **changes)
    problems = plan_for(tmp_path).problems
    assert problems and all(named in problem.message for problem in problems)


@pytest.mark.parametrize("kind", EXPERT_FAMILIES)
def test_the_defaults_of_keys_that_no_shape_depends_on(tmp_path, kind):
    """Some are saved in two places, so that removing one changes nothing."""
    more_experts = {key: 16 for key in ("num_experts", "num_local_experts") if key in EXPERT_FAMILIES[kind]}
    kind = {"qwen3_5_moe": "qwen3_5_moe_text"}.get(kind, kind)
    save_tiny_model(tmp_path, kind, **more_experts)
    rope = ["rope_parameters", "partial_rotary_factor", "rotary_dim", "max_position_embeddings"]
    routing = ["num_experts_per_tok", "norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor"]
    edit_config(tmp_path, remove=[*rope, *routing, "rms_norm_eps", "sliding_window"])
    assert_served_as_in_transformers(tmp_path)
    theirs, ours = tf.AutoConfig.from_pretrained(tmp_path), plan_for(tmp_path).model
    assert (ours.norm.eps, ours.max_positions) == (theirs.rms_norm_eps, theirs.max_position_embeddings)


def test_an_undeclared_bias_of_zeros_is_served(tmp_path):
    save_tiny_model(tmp_path, "llama")
    with editing_tensors(tmp_path) as tensors:
        tensors["model.layers.0.mlp.down_proj.bias"] = -torch.zeros(128, dtype=torch.bfloat16)
    assert_served_as_in_transformers(tmp_path)


def test_qwen2_5_vl_has_its_own_first_windowed_layer(tmp_path):
    save_tiny_model(tmp_path, "qwen2_5_vl", num_hidden_layers=30, use_sliding_window=True, sliding_window=4)
    with editing_json(tmp_path) as config:
        del config["text_config"]["layer_types"], config["text_config"]["max_window_layers"]
    assert_served_as_in_transformers(tmp_path, tf.AutoModelForImageTextToText)


def test_a_flat_qwen2_5_vl_config(tmp_path):
    save_tiny_model(tmp_path, "qwen2_5_vl")
    with editing_json(tmp_path) as config:
        config |= config.pop("text_config") | {"model_type": "qwen2_5_vl", "original_max_position_embeddings": 32}
        config["rope_scaling"] = YARN | {"mrope_section": [4, 6, 6]}
        del config["rope_parameters"]
    assert_served_as_in_transformers(tmp_path, tf.AutoModelForImageTextToText)
