"""Writes a matrix in each format, from the formats' descriptions and with none of quantserve's code.

An encoder maps a float32 matrix to its stored tensors, by the rest of their names, and to the matrix that they stand
for. None of them looks at a value, so on the meta device they give shapes alone.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
NF4 = [-1, -0.696, -0.525, -0.395, -0.284, -0.185, -0.091, 0, 0.08, 0.161, 0.246, 0.338, 0.441, 0.563, 0.723, 1]


@dataclass(frozen=True)
class Format:
    settings: dict  # quantization_config
    encode: Callable


def pack(fields, bits):
    """Unsigned fields along the last dimension, least significant first, into int32 words."""
    if 32 % bits:  # some straddle two words, so they go bit by bit
        return pack((fields.int()[..., None] >> torch.arange(bits, device=fields.device) & 1).flatten(-2), 1)
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=fields.device)
    words = pad(fields.int() & 2**bits - 1, (0, -fields.shape[-1] % len(shifts))).unflatten(-1, (-1, len(shifts)))
    return (words << shifts).sum(-1, dtype=torch.int32)


def block_max(values, rows, columns):
    padded = pad(values, (0, -values.shape[1] % columns, 0, -values.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def spread(per_block, rows, columns, shape):
    return per_block.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def nearest(values, table):
    table = torch.tensor(table, device=values.device)
    codes = (values[..., None] - table).abs().argmin(-1)
    return codes, table[codes]


def integers(weight, bits, group, symmetric, order=None, scale_dtype=torch.float16):
    """Unsigned codes, zero points, scales, each column's group, and the matrix. `order` gives columns their places."""
    group = weight.shape[1] if group < 0 else group
    places = torch.arange(weight.shape[1], device=weight.device) if order is None else order
    ordered, index, top = weight[:, places.argsort()], places // group, 2**bits - 1
    high, low = block_max(ordered, 1, group).clamp(min=0), -block_max(-ordered, 1, group).clamp(min=0)
    span = 2 * torch.maximum(high, -low) if symmetric else high - low
    scales = (span / top).clamp(min=1e-6).to(scale_dtype)
    zeros = torch.full_like(span, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, index]).round() + zeros[:, index]).clamp(0, top)
    return codes, zeros, scales, index, (codes - zeros[:, index]) * scales[:, index]


def gptq(bits=4, group=128, symmetric=True, act_order=False, version=1):
    def encode(weight):
        order = torch.randperm(weight.shape[1], device=weight.device) if act_order else None
        codes, zeros, scales, index, truth = integers(weight, bits, group, symmetric, order)
        if version == 2:
            qzeros = pack(zeros.T, bits)
        elif 32 % bits:
            qzeros = pack((zeros.T - 1) % 2**bits, bits)
        else:
            qzeros = pack(zeros.T, bits) - pack(torch.ones_like(zeros.T), bits)
        return {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": index.int()}, truth

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    return Format(settings | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, encode)


def awq(group=128):
    def interleaved(fields):
        return pack(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(weight):
        codes, zeros, scales, _, truth = integers(weight, 4, group, False)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, truth

    return Format(
        {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}, encode
    )


def bnb_nf4(double=False, block=64):
    def encode(weight):
        flat = weight.reshape(1, -1)
        absmax = block_max(flat.abs(), 1, block).clamp(min=1e-8)
        state = {"quant_type": "nf4", "blocksize": block, "dtype": "bfloat16", "shape": list(weight.shape)}
        stored = {"weight.absmax": absmax[0], "weight.quant_map": torch.tensor(NF4)}
        if double:
            offset, levels = 0.125, torch.linspace(-1, 1, 256)
            outer = block_max((absmax - offset).abs(), 1, 256)
            wide = spread(outer, 1, 256, absmax.shape)
            inner = (((absmax - offset) / wide + 1) * 127.5).ceil().clamp(0, 255).long()
            absmax = levels.to(weight.device)[inner] * wide + offset
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
            stored |= {
                "weight.absmax": inner[0].byte(),
                "weight.nested_absmax": outer[0],
                "weight.nested_quant_map": levels,
            }
        scales = spread(absmax, 1, block, flat.shape)
        codes, values = nearest(flat / scales, NF4)
        codes = pad(codes[0], (0, weight.numel() % 2))
        stored["weight"] = (codes[0::2] << 4 | codes[1::2]).byte()[:, None]
        stored["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
        return stored, (values * scales).view(weight.shape)

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return Format(settings | {"bnb_4bit_use_double_quant": double}, encode)


def bnb_int8():
    def encode(weight):
        largest = weight.abs().amax(1, keepdim=True)
        codes = (weight / largest * 127).round()
        stored = {"weight": codes.char(), "SCB": largest[:, 0], "weight_format": torch.tensor(0).byte()}
        return stored, codes * largest / 127

    return Format({"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}, encode)


def compressed_settings(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "format": layout, "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def ct_packed(bits=4, group=128, symmetric=True, act_order=False):
    def encode(weight):
        order = torch.randperm(weight.shape[1], device=weight.device) if act_order else None
        codes, zeros, scales, index, truth = integers(weight, bits, group, symmetric, order, torch.bfloat16)
        stored = {
            "weight_packed": pack(codes, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(weight.shape),
        }
        stored |= {} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
        return stored | ({"weight_g_idx": index.int()} if act_order else {}), truth

    weights = {"type": "int", "num_bits": bits, "group_size": group, "symmetric": symmetric}
    return Format(compressed_settings("pack-quantized", weights | {"actorder": "group" if act_order else None}), encode)


def ct_w8a8(symmetric=True):
    def encode(weight):
        codes, zeros, scales, _, truth = integers(weight, 8, -1, symmetric, None, torch.bfloat16)
        stored = {"weight": (codes - 128).char(), "weight_scale": scales}
        return stored | ({} if symmetric else {"weight_zero_point": (zeros - 128).char()}), truth

    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    return Format(
        compressed_settings("int-quantized", int8 | {"symmetric": symmetric}, int8 | {"dynamic": True}), encode
    )


def fp8(block=(128, 128), method="fp8"):
    """`block` None: one scale for the whole matrix."""

    def encode(weight):
        size = block or weight.shape
        scales = block_max(weight.abs(), *size) / 448
        wide = spread(scales, *size, weight.shape)
        codes = (weight / wide).clamp(-448, 448).to(torch.float8_e4m3fn)
        if block:
            return {
                "weight": codes,
                "weight_scale_inv" if method == "fp8" else "weight_scale": scales,
            }, codes.float() * wide
        return {"weight": codes, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.05)}, codes.float() * wide

    settings = {
        "fp8": {
            "quant_method": "fp8",
            "weight_block_size": block,
            "activation_scheme": "dynamic" if block else "static",
        },
        "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
        "compressed-tensors": compressed_settings(
            "float-quantized", {"type": "float", "num_bits": 8, "block_structure": block}
        ),
    }
    return Format(settings[method], encode)


def fp4_pairs(weight, scales):
    codes, values = nearest(weight / scales, E2M1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).byte(), values * scales


def nvfp4(method="modelopt"):
    """Each matrix has its own global scale."""

    def encode(weight):
        overall = weight.abs().amax() / (6 * 448)
        scales = (block_max(weight.abs(), 1, 16) / 6 / overall).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        codes, truth = fp4_pairs(weight, spread(scales, 1, 16, weight.shape) * overall)
        if method == "modelopt":
            return {
                "weight": codes,
                "weight_scale": scales,
                "weight_scale_2": overall,
                "input_scale": torch.tensor(0.01),
            }, truth
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / overall[None]}, truth

    if method == "modelopt":
        return Format({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, encode)
    return Format(
        compressed_settings("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 16}), encode
    )


def mxfp4():
    def encode(weight):
        exponents = block_max(weight.abs(), 1, 32).clamp(min=1e-8).log2().floor() - 2
        codes, truth = fp4_pairs(weight, spread(2**exponents, 1, 32, weight.shape))
        return {"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, truth

    return Format(
        compressed_settings("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32}), encode
    )


FORMATS = {
    "gptq": gptq(),
    "gptq-act-order": gptq(group=32, symmetric=False, act_order=True),
    "awq": awq(),
    "bnb-nf4": bnb_nf4(double=True),
    "bnb-int8": bnb_int8(),
    "ct-w4a16": ct_packed(),
    "ct-w8a8": ct_w8a8(),
    "ct-nvfp4": nvfp4("compressed-tensors"),
    "ct-mxfp4": mxfp4(),
    "fp8-block": fp8(),
    "modelopt-fp8": fp8(None, "modelopt"),
    "modelopt-nvfp4": nvfp4(),
}
