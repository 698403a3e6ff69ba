"""A GGUF model, presented as an ordinary checkpoint. Files beside it may be another model's, and are not read."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.files import Files
from quantserve.checkpoint.gguf.header import GgufHeader
from quantserve.checkpoint.gguf.parts import read_model_header
from quantserve.checkpoint.gguf.translate import translate
from quantserve.checkpoint.gguf.types import USE_ANOTHER_TYPE
from quantserve.checkpoint.overrides import apply_overrides, check_overrides
from quantserve.checkpoint.tensors import TensorInfo
from quantserve.errors import CheckpointError


def read_gguf_checkpoint(name: str, files: Files, parts: list[str], overrides: dict[str, Any]) -> Checkpoint:
    header = read_model_header(files, parts)
    _check_types(header, parts[0])
    stored = {
        tensor.name: TensorInfo(tensor.type.name, tensor.shape, tensor.file, tensor.offset)
        for tensor in header.tensors.values()
    }
    config, tensors = translate(header.keys, stored, files)
    is_quantized = any(info.block_type for info in tensors.values())
    return Checkpoint(
        name=name,
        files=files,
        config=apply_overrides(config, overrides),
        overrides=overrides,
        quantization={"quant_method": "gguf"} if is_quantized else {},
        tensors=tensors,
        warnings=check_overrides(config, overrides),
        gguf_keys=header.keys,
    )


def _check_types(header: GgufHeader, file: str) -> None:
    if not header.tensors:
        message = f"{file} holds no tensors, only keys. Name a file with the model's weights."
        raise CheckpointError.of("missing_tensor", message)
    for tensor in header.tensors.values():
        if not tensor.type.is_served:
            message = f"{tensor.file} stores {tensor.name} as {tensor.type}, which is not supported. {USE_ANOTHER_TYPE}"
            raise CheckpointError.of("unsupported_format", message)
