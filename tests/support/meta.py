"""Rewrites a transformers Llama as Meta's SpinQuant or QLoRA checkpoints are published."""

import copy
import json
from pathlib import Path

import torch
from torch.nn.functional import pad

from tests.support.checkpoints import Written, shapes_of

_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
_LORA = {"rank": 16, "scale": 2.0}


def hadamard(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return matrix / size**0.5


@torch.no_grad()
def write_meta(folder, model, kind, group=32):
    """`kind` is spinquant, which pads the MLP with zeros to a power of two, or qlora."""
    config, stored, truth = model.config, {}, {}
    width = 1 << (config.intermediate_size - 1).bit_length() if kind == "spinquant" else config.intermediate_size
    rotation = hadamard(width) if kind == "spinquant" else None
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        weight = tensor.float()
        if weight.ndim == 1:
            parts = {"weight": weight.bfloat16()}
            decoded = parts["weight"].float()
        elif ".layers." not in name:
            parts, decoded = _rounded(weight, 8, weight.shape[1])
        elif kind == "qlora":
            parts, decoded = _adapted(weight, group)
        elif "down_proj" in name:
            parts, decoded = _rounded(pad(weight, (0, width - weight.shape[1])) @ rotation, 4, group)
            decoded = decoded @ rotation
        else:
            parts, decoded = _rounded(
                pad(weight, (0, 0, 0, width - len(weight))) if "mlp" in name else weight, 4, group
            )
        truth[name] = decoded[tuple(map(slice, weight.shape))]
        module = _meta_name(name)
        for suffix, part in parts.items():
            is_rotated = module.endswith(("wq", "wk")) and suffix != "adaptor.A.weight"
            stored[f"{module}.{suffix}"] = _pairs_adjacent(part, config.head_dim) if is_rotated else part

    _save(folder, stored, _params(config, width, kind, group))
    model = copy.deepcopy(model).float()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.load_state_dict(truth)
    return Written(str(folder), model)


def write_sparse_meta(folder, kind):
    """Llama-3.2-1B at its real size, with holes for weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config, stored = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8), {}
    for name, shape in shapes_of(LlamaForCausalLM, config).items():
        parts = {"weight": torch.empty(shape, dtype=torch.int8 if len(shape) == 2 else torch.bfloat16)}
        if len(shape) == 2:
            parts["scales"] = torch.empty(shape[0], shape[1] // 32 if "_proj" in name else 1)
        if kind == "qlora" and "_proj" in name:
            parts["adaptor.A.weight"] = torch.empty(_LORA["rank"], shape[1], dtype=torch.bfloat16)
            parts["adaptor.B.weight"] = torch.empty(shape[0], _LORA["rank"], dtype=torch.bfloat16)
        stored |= {f"{_meta_name(name)}.{suffix}": part for suffix, part in parts.items()}
    with torch.serialization.skip_data():
        _save(folder, stored, _params(config, 8192, kind, 32) | {"rope_theta": 500000.0, "use_scaled_rope": True})
    return str(folder)


def _meta_name(name):
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    return name.removesuffix(".weight")


def _save(folder, stored, params):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(stored, folder / "consolidated.00.pth")
    (folder / "params.json").write_text(json.dumps(params, indent=2))
    (folder / "config.json").write_text("{}")  # the published one names no architecture either


def _params(config, width, kind, group):
    return {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "ffn_dim_multiplier": (width - 0.5) / (8 * config.hidden_size // 3),
        "multiple_of": 32,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_scaled_rope": config.rope_parameters["rope_type"] == "llama3",
        "quantization_args": {"group_size": group},
    } | ({"lora_args": _LORA} if kind == "qlora" else {})


def _rounded(weight, bits, group):
    groups, top = weight.unflatten(1, (-1, group)), 2 ** (bits - 1)
    scales = (groups.abs().amax(2, keepdim=True) / (top - 0.5)).clamp(min=1e-9)
    codes = (groups / scales).round().clamp(-top, top - 1)
    return {"weight": codes.flatten(1).char(), "scales": scales[..., 0]}, (codes * scales).flatten(1)


def _adapted(weight, group):
    """The adaptor takes the matrix's strongest directions, so the model is ruined without it."""
    left, values, right = torch.svd_lowrank(weight, _LORA["rank"])
    up, down = (left * values / _LORA["scale"]).bfloat16(), right.T.bfloat16()
    low_rank = _LORA["scale"] * up.float() @ down.float()
    parts, decoded = _rounded(weight - low_rank, 4, group)
    return parts | {"adaptor.A.weight": down, "adaptor.B.weight": up}, decoded + low_rank


def _pairs_adjacent(rows, head_dim):
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
