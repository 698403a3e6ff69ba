"""Quantized matrices as compressed-tensors stores them, and the settings by which other libraries find them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantserve.quality.schemes import Scheme
from quantserve.quality.source import FUSED_EXPERT, HEAD, Source
from quantserve_kernels.weight import QuantWeight

_ROWS_PACKED_AT_ONCE = 1024
# transformers and vLLM rename what comes before a layer's number, and each in its own way.
_WRAPPERS = re.compile(r"^((model|language_model|backbone)\.)+")


def tensors_of(source: Source, module: str, weight: QuantWeight, scheme: Scheme) -> dict[str, Tensor]:
    names = [module]
    if fused := FUSED_EXPERT.fullmatch(module):  # the format has a module for each matrix of each expert
        parts = ["gate_proj", "up_proj"] if fused["name"] == "gate_up_proj" else [fused["name"]]
        names = [f"{fused['experts']}.{fused['index']}.{part}" for part in parts]
    tensors: dict[str, Tensor] = {}
    for name, codes, scales in zip(names, weight.codes.chunk(len(names)), weight.scales.chunk(len(names)), strict=True):
        tensors |= _module_tensors(name, codes, scales, scheme)
    if module == source.embedding and source.model.tied:  # transformers ties the codes alone
        tensors[f"{HEAD}.weight_scale"] = weight.scales
    return tensors


def _module_tensors(module: str, codes: Tensor, scales: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    codes = codes.cpu()
    tensors = {f"{module}.weight_scale": scales.clone()}  # safetensors takes no two views of one tensor
    if scheme.is_float:
        tensors[f"{module}.weight"] = codes.view(torch.float8_e4m3fn)
    elif scheme.is_packed:
        packed = [_pack(rows, scheme.bits) for rows in codes.split(_ROWS_PACKED_AT_ONCE)]
        tensors[f"{module}.weight_packed"] = torch.cat(packed)
        tensors[f"{module}.weight_shape"] = torch.tensor(codes.shape)
    else:
        tensors[f"{module}.weight"] = (codes ^ 0x80).view(torch.int8)
    return tensors


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Each row is one stream of bits, the least significant first, padded to whole 32-bit words."""
    rows, columns = codes.shape
    eights = np.pad(codes.numpy(), ((0, 0), (0, -columns % 32))).reshape(rows, -1, 8)
    joined = np.zeros(eights.shape[:2], "<u8")
    for place in range(8):
        joined |= eights[:, :, place].astype("<u8") << place * bits
    stream = np.ascontiguousarray(joined.view(np.uint8).reshape(rows, -1, 8)[:, :, :bits]).reshape(rows, -1)
    return torch.from_numpy(stream.view(np.int32)[:, : (columns * bits + 31) // 32])


def make_config(source: Source, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    config = dict(source.plan.checkpoint.config)
    if source.embedding and source.model.tied:
        schemes = {**schemes, HEAD: schemes[source.embedding]}
    elif source.embedding:  # a stored head is used even if the config ties it
        config["tie_word_embeddings"] = False
    groups = [
        {"targets": targets, "weights": scheme.settings(), "input_activations": None, "format": scheme.layout}
        for scheme, targets in _targets(source, schemes)
    ]
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"],
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _ignored(source, schemes),
    }
    return config


def _targets(source: Source, schemes: Mapping[str, Scheme]) -> list[tuple[Scheme, list[str]]]:
    if len(set(schemes.values())) == 1 and not source.embedding:
        return [(next(iter(schemes.values())), ["Linear"])]
    first = []
    if source.experts:  # transformers gives all of them the scheme of the first group that mentions experts
        first.append((schemes[min(source.experts)], [r"re:.*\.experts\.\d+\.\w+$"]))
    targets = defaultdict(list)
    for module, scheme in schemes.items():
        if module not in source.experts:
            targets[scheme].append(_pattern(module))
    return [*first, *targets.items()]


def _ignored(source: Source, schemes: Mapping[str, Scheme]) -> list[str]:
    """Every matrix that stays as it is. A tower is named whole, since its layers are named like the decoder's."""
    tensors = source.plan.checkpoint.tensors
    modules = [name.removesuffix(".weight") for name, info in tensors.items() if len(info.shape) == 2]
    patterns = set()
    for module in {*modules, HEAD} - schemes.keys():
        inner = _WRAPPERS.sub("", module)
        if inner.startswith(("layers.", "blocks.")) or "." not in inner:
            patterns.add(_pattern(module))
        else:
            patterns.add(rf"re:(.*\.)?{re.escape(inner.partition('.')[0])}\..*")
    return sorted(patterns)


def _pattern(module: str) -> str:
    inner = _WRAPPERS.sub("", module)
    if inner.startswith("blocks."):  # as transformers saves Kimi's layers
        return rf"re:(.*\.)?(layers|blocks){re.escape(inner.removeprefix('blocks'))}$"
    return rf"re:(.*\.)?{re.escape(inner)}$"
