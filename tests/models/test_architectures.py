"""Every architecture against transformers, in prefill and decode, and at every kind of layout."""

import functools

import pytest
import torch
from transformers.modeling_layers import MtpModel

from quantserve.models.reference import run_reference
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.reference import ReferenceOps
from tests.support.fixtures import median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for, step_inputs
from tests.support.tiny_models import (
    EXPERT_FAMILIES,
    TEXT_FAMILIES,
    WRAPPERS,
    add_mtp_head,
    edit_config,
    edit_tensors,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

TOKENS = random_tokens(40)
KINDS = ["granite", "llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl", "qwen3_5"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SCALINGS = [
    ("default", {}),
    ("linear", {"factor": 4.0}),
    ("dynamic", {"factor": 4.0}),
    ("llama3", LLAMA3),
    ("yarn", {"factor": 4.0, "original_max_position_embeddings": 128}),
    ("yarn", {"factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8.0, "truncate": False}),
    ("yarn", {"factor": 4.0, "original_max_position_embeddings": 128, "mscale": 2.0, "mscale_all_dim": 0.5}),
]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """The folder and the transformers model of an architecture, made once."""

    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, save_tiny_model(folder, kind)

    return build


def assert_matches(folder, model, tensor=1, pipeline=1, tokens=TOKENS, **options):
    plan, truth = plan_for(folder, tensor, pipeline, **options), true_logprobs(model, tokens)
    torch.testing.assert_close(ThreadedRanks(plan).logprobs(tokens), truth, atol=2e-3, rtol=0)
    hidden = None
    for rank in plan.ranks[::tensor]:
        output = run_reference(plan.checkpoint, plan.model.stage(rank.layers), [tokens[5:9], tokens], hidden)
        hidden = output.hidden
        assert list(output.residuals) == list(rank.layers)
        assert bool(output.logprobs) == (rank.stage == pipeline - 1)
    torch.testing.assert_close(output.logprobs[1], truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_layouts(tiny_model, kind, tensor, pipeline):
    assert_matches(*tiny_model(kind), tensor, pipeline)


@pytest.mark.parametrize(
    ("tensor", "pipeline", "by_expert"), [(1, 1, None), (2, 1, False), (3, 1, False), (3, 1, True), (1, 2, None)]
)
@pytest.mark.parametrize("kind", EXPERT_FAMILIES)
def test_layouts_of_experts(tiny_model, kind, tensor, pipeline, by_expert):
    assert_matches(*tiny_model(kind), tensor, pipeline, enable_expert_parallel=by_expert)


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (3, 2)])
@pytest.mark.parametrize("kind", [*TEXT_FAMILIES, *WRAPPERS])
def test_layouts_past_the_window_and_the_original_context(tiny_model, kind, tensor, pipeline):
    assert_matches(*tiny_model(kind), tensor, pipeline)


@pytest.mark.parametrize("kind", [*EXPERT_FAMILIES, "deepseek_v3", "nemotron3"])
def test_experts_as_transformers_holds_them(tiny_model, tmp_path, kind):
    model = tiny_model(kind)[1]
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in plan_for(tmp_path).checkpoint.tensors)
    assert_matches(tmp_path, model, 2)


@pytest.mark.parametrize("kind", EXPERT_FAMILIES)
def test_experts_in_a_recorded_native_step(tiny_model, kind):
    folder, model = tiny_model(kind)
    ops = NativeOps(torch.bfloat16, 1)
    [rank] = ThreadedRanks(plan_for(folder), ops).models
    inputs, cache = step_inputs(TOKENS, 0, 40), rank.new_cache(dict.fromkeys(rank.cache_kinds, 3))
    replay = ops.capture(lambda: rank.logits(rank.forward(inputs, cache)))
    assert median_kl(true_logprobs(model, TOKENS), replay().log_softmax(-1)) < 0.01


@pytest.mark.parametrize(("kv_heads", "tensor"), [(1, 2), (2, 5), (3, 2), (3, 4)])
def test_norms_over_all_heads_count_a_copied_kv_head_once(tmp_path, kv_heads, tensor):
    model = save_tiny_model(tmp_path, "minimax_m2", num_attention_heads=6, num_key_value_heads=kv_heads)
    assert_matches(tmp_path, model, tensor)


def test_norms_over_all_heads_do_not_overflow_in_float16(tmp_path):
    model = save_tiny_model(tmp_path, "minimax_m2")
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 300
    model.save_pretrained(tmp_path)
    ranks = ThreadedRanks(plan_for(tmp_path, 2), ReferenceOps(torch.device("cpu"), torch.float16))
    assert median_kl(true_logprobs(model, TOKENS), ranks.logprobs(TOKENS)) < 0.01


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("granite", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 100}),
        ("llama", {"head_dim": 48, "num_key_value_heads": 1}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"hidden_act": "gelu_new"}),
        ("mistral", {"sliding_window": 7}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 0}),
        ("qwen3", {"attention_bias": True, "head_dim": 16, "tie_word_embeddings": True}),
        ("qwen3_5", {"linear_value_head_dim": 16, "linear_conv_kernel_dim": 3}),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"], "linear_num_value_heads": 16}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        ("gemma4_edge", {"attention_k_eq_v": True, "attention_bias": True, "num_global_key_value_heads": 1}),
        ("gpt_oss", {"intermediate_size": 128}),  # as published, down_proj is square
        ("mistral3", {"language_model": "mistral4", "tie_word_embeddings": True}),
        ("nemotron3", {"moe_latent_size": None, "use_conv_bias": False, "n_group": 2}),
        ("nemotron3", {"mlp_bias": True, "use_bias": True}),
        ("phi3", {"sliding_window": 7, "original_max_position_embeddings": 40}),  # just short enough
        ("mixtral", {"sliding_window": 7}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3_next", {"linear_num_key_heads": 3, "linear_value_head_dim": 16, "norm_topk_prob": False}),
    ],
)
def test_variations(tmp_path, kind, settings):
    assert_matches(tmp_path, save_tiny_model(tmp_path, kind, **settings), 2, 2)


@pytest.mark.parametrize(("kind", "settings"), SCALINGS)
def test_rope_in_both_spellings(tmp_path, kind, settings):
    model = save_tiny_model(tmp_path, "llama", rope_parameters={"rope_type": kind, "rope_theta": 5e5, **settings})
    assert_matches(tmp_path, model, tokens=random_tokens(256))
    new = plan_for(tmp_path).model
    for key in ("type", "rope_type"):
        scaling = None if kind == "default" else {key: kind, **settings}
        edit_config(tmp_path, remove=["rope_parameters"], rope_theta=500000, rope_scaling=scaling)
        old = plan_for(tmp_path).model
        assert (old.blocks[0].rope, old.max_positions) == (new.blocks[0].rope, new.max_positions)


def test_a_tied_model_may_store_only_its_head(tmp_path):
    model = save_tiny_model(tmp_path, "llama", tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}))
    assert_matches(tmp_path, model)


def test_the_reference_reports_the_layers_that_the_model_does(tiny_model):
    plan = plan_for(tiny_model("qwen3_5")[0])
    model, seen = ThreadedRanks(plan).models[0], {}
    model.forward(
        step_inputs(TOKENS, 0, 40), model.new_cache(dict.fromkeys(model.cache_kinds, 3)), observe=seen.__setitem__
    )
    residuals = run_reference(plan.checkpoint, plan.model, [TOKENS]).residuals
    assert list(seen) == [0, 1, 2, 3]
    torch.testing.assert_close(seen, residuals, atol=1e-3, rtol=1e-2, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "tensor", "pipeline"),
    [
        ("qwen3_5", 1, 1),
        ("qwen3_5", 3, 1),
        ("qwen3_5", 2, 2),
        ("qwen3_5_moe", 2, 2),
        ("qwen3_next", 3, 1),
        ("glm4_moe", 2, 2),
        ("deepseek_v3", 2, 2),
    ],
)
def test_mtp_head(tiny_model, tmp_path, kind, tensor, pipeline):
    folder, model = tiny_model(kind)
    if kind == "qwen3_5_moe":  # transformers reads the experts of this head only if they are fused
        folder = tmp_path
        model.save_pretrained(folder, save_original_format=False)
        edit_tensors(folder, add_mtp_head)
    target = type(model).from_pretrained(folder).eval().requires_grad_(False)
    if kind in ("glm4_moe", "deepseek_v3"):  # transformers looks for it only where the published models have it
        target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    ids = torch.tensor([TOKENS])
    hidden = target.get_decoder()(ids).last_hidden_state[:, :-1]
    head = MtpModel.from_pretrained(target).eval().requires_grad_(False)
    truth = target.lm_head(head.forward_layer(0, hidden, torch.arange(39)[None], None, input_ids=ids[:, 1:]))[0]

    ranks = ThreadedRanks(plan_for(folder, tensor, pipeline, speculative_config={"method": "mtp"}))
    ours = ranks.hidden(TOKENS, [39])

    def predict(model):
        cache = model.mtp.new_cache(dict.fromkeys(model.mtp.cache_kinds, 3))
        steps = [model.mtp.forward(step_inputs(TOKENS[1:], a, b), cache, ours[a:b]) for a, b in ((0, 38), (38, 39))]
        return model.mtp.logits(torch.cat(steps))

    torch.testing.assert_close(ranks.on_stage(pipeline - 1, predict), truth, atol=1e-3, rtol=0)
