"""DeepSeek-V3 with the published files' types: float32 block scales and a float32 choice bias.

transformers' internal quantizer gives the codes and scales. Ours are the padding of partial blocks, which it would
skip; the config block; and a bias near 7, so that rounding it to bfloat16 changes the choice of experts.
"""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.checkpoints import save
from tests.support.tiny_models import save_tiny_model

SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# kv_a_proj_with_mqa has 144 rows: its last block is partial, as published.
SIZES = {
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 16,
}


def save_deepseek_fp8(folder):
    """Returns transformers' model of the same weights, as it dequantizes them."""
    model = save_tiny_model(folder, "deepseek_v3", **SIZES)
    owner = SimpleNamespace(quantization_config=tf.FineGrainedFP8Config())
    truth = load_file(folder / "model.safetensors")
    stored = dict(truth)
    for name, tensor in truth.items():
        if name.endswith("e_score_correction_bias"):
            stored[name] = truth[name] = 7 + tensor / 4
        elif "_proj" in name and "eh_proj" not in name:
            rows, columns = tensor.shape
            found = Fp8Quantize(owner)._quantize_one(name, F.pad(tensor, (0, -columns % 128, 0, -rows % 128)))
            codes, scales = found[name], found[f"{name}_scale_inv"]
            stored[name], stored[f"{name}_scale_inv"] = codes[:rows, :columns], scales
            truth[name] = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)[:rows, :columns]
    config = json.loads((folder / "config.json").read_text())
    save(folder / "truth", config, truth)
    save(folder, config | {"quantization_config": SETTINGS}, stored)
    return type(model).from_pretrained(folder / "truth", dtype=torch.float32).requires_grad_(False)
