"""Tiny random models of each architecture, built and saved by transformers, whose output is the truth."""

import json
from copy import deepcopy
from functools import partial

import numpy as np
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file

from tests.support.checkpoints import editing_json, editing_tensors, encode, save
from tests.support.encoders import ct_packed

IMAGE_TOKEN, IMAGE_START, IMAGE_END = 250, 252, 253
_VISION_TOKENS = {
    "video_token_id": 251,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
_TEXT = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 80, "num_heads": 4, "out_hidden_size": 128}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_mtp_layers": 1,  # transformers' MtpModel needs these two; published configs lack them
    "mtp_layer_types": ["full_attention"],
}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
_QWEN_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 160}
_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 96}
_GLM = {
    "head_dim": 48,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
EXPERT_FAMILIES = {
    "glm4_moe": _GLM,
    "granitemoe": _GRANITE | _MIXTRAL,
    "minimax_m2": _MIXTRAL | {"head_dim": 48, "rotary_dim": 24},
    "mixtral": _MIXTRAL,
    "qwen3_5_moe": _QWEN3_5 | HYBRID | _QWEN_SHARED,
    "qwen3_moe": _QWEN_EXPERTS | {"head_dim": 48, "norm_topk_prob": True},
    "qwen3_next": _QWEN3_5 | HYBRID | _QWEN_SHARED,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_MISTRAL_YARN = _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.5}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 8 for pair in range(12)],
    "long_factor": [2.0 + pair for pair in range(12)],
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "n_group": 2,
    "topk_group": 1,
    "rope_parameters": _MISTRAL_YARN,
}
_DEEPSEEK = _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
_MINISTRAL = {"head_dim": 48, "rope_parameters": _MISTRAL_YARN}
_ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _ALTERNATING | {"head_dim": 48, "final_logit_softcapping": 5.0}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 40, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
_GEMMA4_MOE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 96,
}
_GEMMA4_EDGE = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *_ALTERNATING["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 96,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": 259,
}
_MAMBA = {"head_dim": 48, "mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 3, "ssm_state_size": 16}
_NEMOTRON3 = _MAMBA | {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "moe_latent_size": 64,
    "routed_scaling_factor": 2.5,
}
# Each has a model_type and its settings. Windows and original contexts are short, so that a few tokens pass them.
TEXT_FAMILIES = {
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma4_text": ("gemma4_text", _GEMMA4),
    "gemma4_edge": ("gemma4_text", _GEMMA4_EDGE),
    "gemma4_moe": ("gemma4_text", _GEMMA4_MOE),
    "gpt_oss": ("gpt_oss", _MIXTRAL | _ALTERNATING | {"head_dim": 48, "swiglu_limit": 1.5, "rope_parameters": _YARN}),
    "ministral3": ("ministral3", _MINISTRAL),
    "mistral4": ("mistral4", _LATENT),
    "nemotron_h": ("nemotron_h", _MAMBA | {"layers_block_type": ["linear_attention", "full_attention", "mlp"]}),
    "nemotron3": ("nemotron_h", _NEMOTRON3),
    "phi3": ("phi3", {"pad_token_id": 0, "original_max_position_embeddings": 24, "rope_parameters": _LONGROPE}),
}
# These have a vision tower that is not run, beside one of the families above.
WRAPPERS = {"kimi_k25": "deepseek_v3", "mistral3": "ministral3"}
_IDLE_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QUANTIZED = r"(_proj(_with_mqa)?|_projection|_input_gate)$"
_SETTINGS = {
    "granite": _GRANITE,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe_text": EXPERT_FAMILIES["qwen3_5_moe"],
} | EXPERT_FAMILIES
PATCH_SIZES = {"qwen2_5_vl": 14, "qwen3_5": 16, "qwen3_5_moe": 16}  # of the families that see


def build_tiny_model(kind, image_token=IMAGE_TOKEN, **overrides):
    """`kind` is a model_type or one of `TEXT_FAMILIES`, and `overrides` go in the text config."""
    if kind in TEXT_FAMILIES:
        config = _text_config(kind, overrides)
        return auto_class(config.model_type).from_config(config)
    if kind in WRAPPERS:
        text = _text_config(overrides.pop("language_model", WRAPPERS[kind]), overrides)
        sizes = {"projection_hidden_size": 16} if kind == "kimi_k25" else {}
        config = tf.AutoConfig.for_model(kind, text_config=text, vision_config=dict(_IDLE_TOWER), **sizes)
        config.tie_word_embeddings = text.tie_word_embeddings
        return tf.AutoModelForImageTextToText.from_config(config)
    text = _TEXT | _SETTINGS.get(kind, {}) | overrides
    if kind not in PATCH_SIZES:
        return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **text))
    rope = {"rope_type": "default", "rope_theta": 100.0}
    if kind == "qwen2_5_vl":
        rope |= {"mrope_section": [4, 6, 6]}
        tower = {"fullatt_block_indexes": [1], "window_size": 56}
    else:
        rope |= {"partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
        tower = {"num_position_embeddings": 25}
    config = tf.AutoConfig.for_model(
        kind,
        text_config={"rope_parameters": rope} | text,
        vision_config=_TOWER | tower,
        image_token_id=image_token,
        **_VISION_TOKENS,
    )
    return tf.AutoModelForImageTextToText.from_config(config)


def auto_class(model_type):
    """transformers lists Mistral 4, which has no tower, only among the models that have one."""
    sees = model_type in (*PATCH_SIZES, *WRAPPERS, "mistral4")
    return tf.AutoModelForImageTextToText if sees else tf.AutoModelForCausalLM


def _text_config(kind, overrides):
    model_type, settings = TEXT_FAMILIES[kind]
    return tf.AutoConfig.for_model(model_type, **deepcopy(_TEXT | settings | overrides))


def save_tiny_model(folder, kind, *, seed=0, **overrides):
    """Returns the model. A family that is published with an MTP head gets one."""
    torch.manual_seed(seed)
    model = build_tiny_model(kind, **overrides).eval().requires_grad_(False)
    for parameter in model.parameters():
        # Norms and biases leave their neutral values, so that forgetting one shows.
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            inputs = parameter.shape[-1] if parameter.dim() == 3 else parameter[0].numel()
            parameter.normal_(std=inputs**-0.5)
    for bias in choice_biases(model):
        bias.normal_(std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    if kind in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
        edit_tensors(folder, add_mtp_head)
    if kind in ("glm4_moe", "deepseek_v3"):
        edit_tensors(folder, partial(add_numbered_mtp_head, depth=model.config.num_hidden_layers))
    return model


def save_quantized_model(folder, kind, **overrides):
    """In int4, with each matrix that is a module of its own. Returns transformers' model of the same weights."""
    model = save_tiny_model(folder, kind, **overrides)
    config = json.loads((folder / "config.json").read_text())
    stored, truth, settings = encode(load_file(folder / "model.safetensors"), ct_packed(group=32), only=_QUANTIZED)
    save(folder / "truth", config, truth)
    save(folder, config | {"quantization_config": settings}, stored)
    return type(model).from_pretrained(folder / "truth", dtype=torch.float32).requires_grad_(False)


def choice_biases(model):
    return [buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")]


def add_mtp_head(tensors):
    """As Qwen stores it."""
    layer = next(name for name in tensors if name.endswith("self_attn.q_norm.weight")).split("self_attn")[0]
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    _add_head(tensors, layer, "mtp.layers.0.", [f"mtp.{norm}" for norm in norms], "mtp.fc")


def add_numbered_mtp_head(tensors, depth):
    """As GLM and DeepSeek store it, with copies of the embedding and the output head."""
    head = f"model.layers.{depth}."
    norms = [head + norm for norm in ("shared_head.norm", "hnorm", "enorm")]
    _add_head(tensors, f"model.layers.{depth - 1}.", head, norms, f"{head}eh_proj")
    tensors[f"{head}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors[f"{head}shared_head.head.weight"] = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])


def _add_head(tensors, layer, head, norms, join):
    for name in [name for name in tensors if name.startswith(layer)]:
        tensor = tensors[name]  # rolled, so that it differs and stays valid in any format
        tensors[name.replace(layer, head)] = (
            tensor.roll(1, 0) if tensor.itemsize > 1 and tensor.dim() else tensor.clone()
        )
    hidden = len(tensors[f"{layer}input_layernorm.weight"])
    for norm in norms:
        tensors[f"{norm}.weight"] = 0.3 * torch.randn(hidden)
    tensors[f"{join}.weight"] = torch.randn(hidden, 2 * hidden) / hidden**0.5


def edit_tensors(folder, edit):
    """`edit` changes the dict of a one-file checkpoint's tensors in place."""
    with editing_tensors(folder) as tensors:
        edit(tensors)


def edit_config(folder, *, remove=(), **changes):
    with editing_json(folder) as config:
        config.update(changes)
        for key in remove:
            config.pop(key, None)


def random_tokens(count, seed=0):
    return torch.randint(3, IMAGE_TOKEN, [count], generator=torch.Generator().manual_seed(seed)).tolist()


def noise_image(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def true_logprobs(model, tokens, **inputs):
    return model(torch.tensor([tokens]), use_cache=False, **inputs).logits[0].log_softmax(-1)
