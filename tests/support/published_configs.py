"""What published models' config.json files say, in their own spelling. Token ids, training and towers are left out."""

SLIDING, FULL = "sliding_attention", "full_attention"


def _sizes(layers, hidden, mlp, heads, kv_heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | more


def _named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type}


def _own_code(module, stem, head="ForCausalLM"):
    config, model = f"configuration_{module}.{stem}Config", f"modeling_{module}.{stem}{head}"
    return {"auto_map": {"AutoConfig": config, "AutoModelForCausalLM": model}}


def _alternating(layers, period):
    return ([SLIDING] * (period - 1) + [FULL]) * (layers // period)


def _yarn(factor, original, **more):
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0}
    return ramp | {"factor": factor, "original_max_position_embeddings": original} | more


# Gemma 3's larger models leave out all that is transformers' default: the vocabulary, the context and both bases.
GEMMA_3_27B = _named("Gemma3ForConditionalGeneration", "gemma3") | {
    "text_config": {
        **_sizes(62, 5376, 21504, 32, 16, head_dim=128, model_type="gemma3_text"),
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}
GEMMA_3_1B = _named("Gemma3ForCausalLM", "gemma3_text") | {
    **_sizes(26, 1152, 6912, 4, 1, head_dim=256, vocab_size=262144, max_position_embeddings=32768),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "rope_scaling"]),
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 10000,
    "rope_theta": 1000000,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
}


def _gemma4(text, period=6):
    shared = {
        **dict.fromkeys(["expert_intermediate_size", "num_experts", "top_k_experts"]),
        "model_type": "gemma4_text",
        "attention_bias": False,
        "enable_moe_block": False,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": _alternating(text["num_hidden_layers"], period),
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
            SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
        },
        "tie_word_embeddings": True,
        "use_double_wide_mlp": False,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    }
    wrapper = _named("Gemma4ForConditionalGeneration", "gemma4")
    return wrapper | {"tie_word_embeddings": True, "text_config": shared | text}


_LARGE_GEMMA = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "num_kv_shared_layers": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_SMALL_GEMMA = {
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
    "num_global_key_value_heads": None,
    "sliding_window": 512,
    "use_bidirectional_attention": None,
}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA_4_31B = _gemma4(_LARGE_GEMMA | _sizes(60, 5376, 21504, 32, 16, num_global_key_value_heads=4))
GEMMA_4_26B = _gemma4(_LARGE_GEMMA | _sizes(30, 2816, 2112, 16, 8, num_global_key_value_heads=2) | _GEMMA_EXPERTS)
GEMMA_4_12B = _gemma4(
    _LARGE_GEMMA | _sizes(48, 3840, 15360, 16, 8, num_global_key_value_heads=1, model_type="gemma4_unified_text")
) | _named("Gemma4UnifiedForConditionalGeneration", "gemma4_unified")
GEMMA_4_E4B = _gemma4(_SMALL_GEMMA | _sizes(42, 2560, 10240, 8, 2, num_kv_shared_layers=18))
GEMMA_4_E2B = _gemma4(_SMALL_GEMMA | _sizes(35, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True), 5)

PHI_4 = _named("Phi3ForCausalLM", "phi3") | {
    **_sizes(40, 5120, 17920, 40, 10, vocab_size=100352, max_position_embeddings=16384),
    "attention_bias": False,
    "hidden_act": "silu",
    "original_max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 250000.0,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
PHI_3_MINI = PHI_4 | {
    **_sizes(32, 3072, 8192, 32, 32, vocab_size=32064, max_position_embeddings=4096),
    **_own_code("phi3", "Phi3"),
    "original_max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "sliding_window": 2047,
}
# There are 48 factors of each kind. These values stand in for them.
PHI_3_5_MINI = PHI_3_MINI | {
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": list(range(1, 49))},
    "sliding_window": 262144,
}
PHI_4_MINI = PHI_3_5_MINI | {
    **_sizes(32, 3072, 8192, 24, 8, vocab_size=200064, partial_rotary_factor=0.75, tie_word_embeddings=True),
    "full_attn_mod": 1,
    "lm_head_bias": False,
    "mlp_bias": False,
}


def _mistral3(model_type, text, **top):
    shared = {"head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-5, "sliding_window": None, "vocab_size": 131072}
    text_config = shared | text | {"model_type": model_type}
    return _named("Mistral3ForConditionalGeneration", "mistral3") | top | {"text_config": text_config}


def _mistral_yarn(theta, factor, original):
    scales = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    rope = _yarn(factor, original, rope_theta=theta, rope_type="yarn", type="yarn") | scales
    return {"rope_parameters": rope, "max_position_embeddings": int(factor * original)}


# It has a head of its own, though it leaves out tie_word_embeddings, which transformers then takes to be true.
MISTRAL_SMALL_3_2 = _mistral3("mistral", _sizes(40, 5120, 32768, 32, 8, max_position_embeddings=131072, rope_theta=1e9))
MINISTRAL_3_8B = _mistral3(
    "ministral3", _sizes(34, 4096, 14336, 32, 8) | _mistral_yarn(1e6, 16.0, 16384), tie_word_embeddings=False
)
MISTRAL_SMALL_4 = _mistral3(
    "mistral4",
    {
        **_sizes(36, 4096, 12288, 32, 32, rms_norm_eps=1e-6, first_k_dense_replace=0),
        **_mistral_yarn(1e4, 128.0, 8192),
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "rope_interleave": True,
    },
    tie_word_embeddings=False,
)

GPT_OSS_20B = _named("GptOssForCausalLM", "gpt_oss") | {
    **_sizes(24, 2880, 2880, 64, 8, head_dim=64, vocab_size=201088, max_position_embeddings=131072),
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "attention_bias": True,
    "hidden_act": "silu",
    "initial_context_length": 4096,
    "layer_types": _alternating(24, 2),
    "rms_norm_eps": 1e-5,
    "rope_scaling": _yarn(32.0, 4096, rope_type="yarn", truncate=False),
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}
GPT_OSS_120B = GPT_OSS_20B | {"num_hidden_layers": 36, "layer_types": _alternating(36, 2), "num_local_experts": 128}

_DEEPSEEK_YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
# R1 and V3.1 have the same.
DEEPSEEK_V3 = _named("DeepseekV3ForCausalLM", "deepseek_v3") | {
    **_sizes(61, 7168, 18432, 128, 128, vocab_size=129280, max_position_embeddings=163840),
    **_own_code("deepseek", "DeepseekV3"),
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "ep_size": 1,
    "attention_bias": False,
    "first_k_dense_replace": 3,
    "hidden_act": "silu",
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_scaling": _yarn(40, 4096) | _DEEPSEEK_YARN,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
KIMI_K2 = DEEPSEEK_V3 | {
    **_sizes(61, 7168, 18432, 64, 64, vocab_size=163840, max_position_embeddings=131072, model_type="kimi_k2"),
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "rope_scaling": _yarn(32.0, 4096, beta_fast=1.0) | _DEEPSEEK_YARN,
    "rope_theta": 50000.0,
}
KIMI_K2_5 = _named("KimiK25ForConditionalGeneration", "kimi_k25") | {
    **_own_code("kimi_k25", "KimiK25", "ForConditionalGeneration"),
    "tie_word_embeddings": False,
    "text_config": {
        **KIMI_K2,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_scaling": _yarn(64.0, 4096) | _DEEPSEEK_YARN,
    },
}


def _nemotron(pattern, hidden, mlp, heads, kv_heads, **own):
    shared = {
        **_sizes(len(pattern), hidden, mlp, heads, kv_heads, vocab_size=131072, hybrid_override_pattern=pattern),
        **_own_code("nemotron_h", "NemotronH"),
        **dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias", "residual_in_fp32"], False),
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "expand": 2,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "mamba_hidden_act": "silu",
        "mlp_hidden_act": "relu2",
        "time_step_floor": 1e-4,
        "time_step_min": 1e-3,
        "time_step_max": 0.1,
        "layer_norm_epsilon": 1e-5,
        "sliding_window": None,
        "tie_word_embeddings": False,
    }
    return _named("NemotronHForCausalLM", "nemotron_h") | shared | own


_NO_LIMIT = {"time_step_limit": [0.0, float("inf")]}
# They name a base for RoPE, and have no RoPE.
_NEMOTRON_3 = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_theta": 10000,
    "partial_rotary_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "mamba_ssm_cache_dtype": "float32",
    "norm_eps": 1e-5,
}
_H_PATTERN = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
_V2_PATTERN = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
_NANO_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_SUPER_PATTERN = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
NEMOTRON_H_8B = _nemotron(_H_PATTERN, 4096, 21504, 32, 8, attention_head_dim=128, max_position_embeddings=8192)
NEMOTRON_NANO_9B = _nemotron(_V2_PATTERN, 4480, 15680, 40, 8, head_dim=128, mamba_head_dim=80, **_NO_LIMIT) | {
    "mamba_num_groups": 8,
    "mamba_state_dim": 128,
    "max_position_embeddings": 131072,
}
NEMOTRON_3_NANO = _nemotron(_NANO_PATTERN, 2688, 1856, 32, 2, mamba_num_heads=64, **_NEMOTRON_3) | {
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
NEMOTRON_3_SUPER = _nemotron(_SUPER_PATTERN, 4096, 2688, 32, 2, **_NEMOTRON_3, **_NO_LIMIT) | {
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "routed_scaling_factor": 5.0,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
    "moe_latent_size": 1024,
    "mtp_hybrid_override_pattern": "*E",
    "num_nextn_predict_layers": 1,
}
