"""How published checkpoints are quantized: their settings, the modules that these cover, and each one's tensors."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, int32, uint8

EXPERTS = r"\.experts\."
LINEARS = r"(?<!eh)_proj(_with_mqa)?$"


@functools.cache
def hole(shape, dtype=bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True, kw_only=True)
class Quantization:
    tensors: Callable | None = None  # from a matrix's shape, its tensors by the rest of their names
    only: str = LINEARS
    settings: dict | None = None  # quantization_config
    in_text_config: bool = False
    side_file: dict | None = None  # what hf_quant_config.json has under "quantization"
    takes_experts_apart: bool = True
    kv_scales: tuple[str, ...] = ()  # under each attention module

    def encode(self, shapes):
        stored = {}
        for name, shape in shapes.items():
            module = name.removesuffix(".weight")
            if self.tensors and len(shape) > 1 and re.search(self.only, module):
                stored |= {module + rest: tensor for rest, tensor in self.tensors(*shape).items()}
            else:
                stored[name] = hole(shape, float32 if name.endswith("correction_bias") else bfloat16)
            if module.endswith(".o_proj"):
                stored |= {module.replace("o_proj", rest): hole((), float32) for rest in self.kv_scales}
        return stored


def _awq(rows, columns):
    groups = columns // 128
    packed = {".qweight": hole((columns, rows // 8), int32), ".qzeros": hole((groups, rows // 8), int32)}
    return packed | {".scales": hole((groups, rows), float16)}


def _packed_int4(group):
    def tensors(rows, columns):
        scales = {".weight_scale": hole((rows, columns // group)), ".weight_shape": hole((2,), int32)}
        return scales | {".weight_packed": hole((rows, columns // 8), int32)}

    return tensors


def _fp8_blocks(rows, columns):
    blocks = -(-rows // 128), -(-columns // 128)
    return {".weight": hole((rows, columns), float8_e4m3fn), ".weight_scale_inv": hole(blocks, float32)}


def _mistral_fp8(*shape):
    codes = hole(shape, float8_e4m3fn)
    if len(shape) == 2:
        return {".weight": codes, ".weight_scale_inv": hole(()), ".activation_scale": hole(())}
    return {"": codes, "_scale_inv": hole((shape[0], 1, 1)), "_activation_scale": hole(shape[:1])}


def _modelopt_fp8(rows, columns):
    scales = dict.fromkeys([".weight_scale", ".input_scale"], hole((), float32))
    return scales | {".weight": hole((rows, columns), float8_e4m3fn)}


def _nvfp4(rows, columns):
    blocks = {".weight": hole((rows, columns // 2), uint8), ".weight_scale": hole((rows, columns // 16), float8_e4m3fn)}
    return blocks | dict.fromkeys([".weight_scale_2", ".input_scale"], hole((), float32))


def _mxfp4(count, inputs, outputs):
    """Unquantized, gpt-oss's experts have their inputs first."""
    blocks = count, outputs, inputs // 32
    return {"_blocks": hole((*blocks, 16), uint8), "_scales": hole(blocks, uint8)}


def _compressed_int4(group, ignore):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": True}
    scheme = {"targets": ["Linear"], "input_activations": None, "weights": weights | {"actorder": None}}
    layout = {"format": "pack-quantized", "config_groups": {"group_0": scheme}, "kv_cache_scheme": None}
    return {"quant_method": "compressed-tensors", "ignore": ignore} | layout


def _modelopt(algorithm, tensors, only, settings=None):
    side_file = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    side_file |= {"group_size": 16} if algorithm == "NVFP4" else {}
    kv_scales = "k_proj.k_scale", "v_proj.v_scale"
    return Quantization(tensors=tensors, only=only, settings=settings, side_file=side_file, kv_scales=kv_scales)


_FP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
# Newer releases of ModelOpt repeat the side file in config.json, in the words of compressed-tensors.
_NVFP4_IN_CONFIG = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "config_groups": {"group_0": {"input_activations": _FP4, "weights": _FP4, "targets": ["Linear"]}},
    "ignore": ["lm_head", "model.embed_vision*", "model.language_model.layers.0.self_attn*", "model.vision_tower*"],
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_KIMI_IGNORES = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
_GPT_OSS_IGNORES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]

BFLOAT16 = Quantization(takes_experts_apart=False)
QUANTIZATIONS = {
    "bfloat16": BFLOAT16,
    "w4a16": Quantization(tensors=_packed_int4(128), settings=_compressed_int4(128, ["lm_head"])),
    "int4 experts": Quantization(
        tensors=_packed_int4(32), only=EXPERTS, settings=_compressed_int4(32, _KIMI_IGNORES), in_text_config=True
    ),
    "awq": Quantization(tensors=_awq, settings=_AWQ | {"modules_to_not_convert": None}),
    "awq but for the latent": Quantization(
        tensors=_awq,
        only=r"(?<!eh)_proj$",
        settings=_AWQ | {"modules_to_not_convert": ["self_attn.kv_a_proj_with_mqa"]},
    ),
    "fp8 blocks": Quantization(
        tensors=_fp8_blocks,
        settings={"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128] * 2},
    ),
    "fp8 tensors": Quantization(
        tensors=_mistral_fp8,
        settings={"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None},
        takes_experts_apart=False,
    ),
    "mxfp4": Quantization(
        tensors=_mxfp4,
        only=r"\.experts\.\w+_proj$",
        settings={"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS_IGNORES},
        takes_experts_apart=False,
    ),
    "modelopt fp8": _modelopt("FP8", _modelopt_fp8, r"^backbone.*(in|out|up|down)_proj$"),
    "nvfp4": _modelopt("NVFP4", _nvfp4, r"^backbone.*(in|out|up|down)_proj$"),
    "nvfp4 experts": _modelopt("NVFP4", _nvfp4, EXPERTS, settings=_NVFP4_IN_CONFIG),
    "nvfp4 mlps": _modelopt("NVFP4", _nvfp4, r"\.mlp\.", settings=_NVFP4_IN_CONFIG),
    # The MTP head, which has the number 2 or 61, stays unquantized.
    "nvfp4 but for the latent": _modelopt("NVFP4", _nvfp4, r"layers\.(?!(2|61)\.).*(gate|up|down|o)_proj$"),
}
