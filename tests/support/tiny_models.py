"""Tiny random models of each architecture, built and saved by transformers, whose output is the truth."""

import numpy as np
import torch
import transformers as tf
from PIL import Image

from tests.support.checkpoints import editing_json, editing_tensors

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


def build_tiny_model(kind, image_token=IMAGE_TOKEN, **overrides):
    """`kind` is a model_type, and `overrides` go in the text config."""
    vision_tokens = _VISION_TOKENS | {"image_token_id": image_token}
    if kind == "qwen2_5_vl":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
        config = tf.Qwen2_5_VLConfig(
            text_config={**_TEXT, "rope_parameters": rope, **overrides},
            vision_config={**_TOWER, "fullatt_block_indexes": [1], "window_size": 56},
            **vision_tokens,
        )
        return tf.Qwen2_5_VLForConditionalGeneration(config)
    if kind == "qwen3_5":
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
        config = tf.Qwen3_5Config(
            text_config={**_TEXT, **_QWEN3_5, "rope_parameters": rope, **overrides},
            vision_config={**_TOWER, "num_position_embeddings": 25},
            **vision_tokens,
        )
        return tf.Qwen3_5ForConditionalGeneration(config)
    if kind == "granite":
        overrides = _GRANITE | overrides
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **{**_TEXT, **overrides}))


def save_tiny_model(folder, kind, *, seed=0, **overrides):
    """Returns the model. Qwen3.5 gets an MTP head."""
    torch.manual_seed(seed)
    model = build_tiny_model(kind, **overrides).eval().requires_grad_(False)
    for parameter in model.parameters():
        # Norms and biases leave their neutral values, so that forgetting one shows.
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    if kind == "qwen3_5":
        edit_tensors(folder, add_mtp_head)
    return model


def add_mtp_head(tensors):
    layer = next(name for name in tensors if name.endswith("self_attn.q_norm.weight")).split("self_attn")[0]
    for name in [name for name in tensors if name.startswith(layer)]:
        tensor = tensors[name]  # rolled, so that it differs and stays valid in any format
        tensors[name.replace(layer, "mtp.layers.0.")] = (
            tensor.roll(1, 0) if tensor.itemsize > 1 and tensor.dim() else tensor.clone()
        )
    hidden = len(tensors[f"{layer}input_layernorm.weight"])
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        tensors[f"mtp.{norm}.weight"] = 0.3 * torch.randn(hidden)
    tensors["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) / hidden**0.5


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
    return model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)
