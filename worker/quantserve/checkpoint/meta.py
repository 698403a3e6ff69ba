"""Meta's own layout (params.json and consolidated.00.pth), presented as an ordinary Llama."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files
from quantserve.checkpoint.rearranged import Order
from quantserve.checkpoint.shards import META_WEIGHTS, weight_files
from quantserve.checkpoint.tensors import TensorInfo
from quantserve.checkpoint.torch_zip import read_torch_zip
from quantserve.errors import CheckpointError

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_NAME = re.compile(rf"(layers\.\d+\.)?({'|'.join(map(re.escape, _MODULES))})\.(.+)")
_OTHER_ARCHITECTURES = (
    "moe_args",
    "moe",
    "vision_args",
    "use_qk_norm",
    "use_hf_rope",
    "sliding_window",
    "attention_chunk_size",
    "nope_layer_interval",
    "no_rope_layer_interval",
    "yarn",
    "llama_4_scaling",
)
_LLAMA_2_VOCABULARIES = range(32000, 64000)  # fine-tunes add tokens
_LLAMA_3_VOCABULARY = 128256


def read_meta_checkpoint(name: str, files: Files) -> Checkpoint:
    if len(weight_files(files)) > 1:
        message = f"{name} is split over several consolidated.*.pth files, which is not supported. Use its safetensors."
        raise CheckpointError.of("unsupported_format", message)
    params = files.read_json("params.json")
    if params is None:
        raise CheckpointError.of("missing_config", f"{name} has {META_WEIGHTS} but no params.json. {DOWNLOAD_AGAIN}")
    params = {key: value for key, value in params.items() if value is not None}
    for key in _OTHER_ARCHITECTURES:
        if params.get(key):
            message = f"params.json sets {key}, so {name} is not a plain Llama. Use its safetensors checkpoint."
            raise CheckpointError.of("unsupported_architecture", message)
    stored = read_torch_zip(files, META_WEIGHTS)
    config = _config(params, stored)
    tensors = dict(_renamed(key, info, config["head_dim"]) for key, info in stored.items() if key != "rope.freqs")
    return Checkpoint(name, files, config, _quantization(params, stored), tensors)


def _renamed(name: str, info: TensorInfo, head_dim: int) -> tuple[str, TensorInfo]:
    match = _NAME.fullmatch(name)
    if match is None:
        return name, info  # for the plan to report
    layer, module, suffix = match.groups()
    if not suffix.startswith("adaptor."):  # the published files have dimensions of size 1 to spare
        info = info.view(*(size for size in info.shape if size != 1))
    is_rotated = module in ("attention.wq", "attention.wk") and suffix != "adaptor.A.weight"
    if is_rotated and info.shape and info.shape[0] % head_dim == 0:
        info = replace(info, row_order=Order.of_pairs(head_dim))
    return f"{'model.' + layer if layer else ''}{_MODULES[module]}.{suffix}", info


def _config(params: dict[str, Any], stored: dict[str, TensorInfo]) -> dict[str, Any]:
    width, heads = _count(params, "dim"), _count(params, "n_heads")
    head_dim = _count(params, "head_dim", width // heads)
    if head_dim % 2:
        raise CheckpointError.of("invalid_config", f"params.json implies heads of odd size {head_dim}. Correct it.")
    vocabulary, key_rows = _rows(stored, "tok_embeddings.weight"), _rows(stored, "layers.0.attention.wk.weight")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": _rows(stored, "layers.0.feed_forward.w1.weight"),
        "num_hidden_layers": _count(params, "n_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": _count(params, "n_kv_heads", key_rows // head_dim or heads),
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "rms_norm_eps": params.get("norm_eps", 1e-5),
        "rope_theta": params.get("rope_theta", 10000.0 if vocabulary in _LLAMA_2_VOCABULARIES else 500000.0),
        "max_position_embeddings": _count(params, "max_seq_len", 131072 if params.get("use_scaled_rope") else 8192),
        "tie_word_embeddings": "output.weight" not in stored and "output.scales" not in stored,
    }
    if params.get("use_scaled_rope"):
        # Nothing in the files gives the factor: Llama 3.2's 1B and 3B use 32, and the larger Llamas 8.
        factor = params.get("rope_scale_factor") or params.get("rope_scaling_factor") or (32 if width < 4096 else 8)
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": params.get("high_freq_factor", 4.0),
            "original_max_position_embeddings": 8192,
        }
    if vocabulary == _LLAMA_3_VOCABULARY:
        config |= {"bos_token_id": 128000, "eos_token_id": [128001, 128008, 128009]}
    return config


def _quantization(params: dict[str, Any], stored: dict[str, TensorInfo]) -> dict[str, Any]:
    arguments, lora = params.get("quantization_args") or {}, params.get("lora_args") or {}
    if not isinstance(arguments, dict) or not isinstance(lora, dict):
        message = "quantization_args and lora_args in params.json must be JSON objects. Correct them."
        raise CheckpointError.of("invalid_config", message)
    if not arguments and not any(name.endswith(".scales") for name in stored):
        return {}
    has_adaptors = bool(lora) or any(".adaptor." in name for name in stored)
    spinquant = arguments.get("spinquant")
    return arguments | {
        "quant_method": "meta",
        "spinquant": not has_adaptors if spinquant is None else spinquant,  # no tensor shows it
        "lora_scale": lora.get("scale", 2.0) if has_adaptors else None,
    }


def _count(params: dict[str, Any], key: str, default: int | None = None) -> int:
    value = params.get(key, default)
    if type(value) is not int or value <= 0:
        raise CheckpointError.of("invalid_config", f"{key} in params.json must be a positive integer. Correct it.")
    return value


def _rows(stored: dict[str, TensorInfo], name: str) -> int:
    if name not in stored or not stored[name].shape:
        raise CheckpointError.of("missing_tensor", f"{META_WEIGHTS} has no {name}. Use a Llama checkpoint from Meta.")
    return stored[name].shape[0]
