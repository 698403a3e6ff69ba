"""A PEFT adapter's folder, presented as a checkpoint."""

from __future__ import annotations

from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Files, adapter_weights
from quantserve.checkpoint.shards import read_weight_file
from quantserve.errors import CheckpointError


def read_adapter(name: str, files: Files) -> Checkpoint:
    """Its tensors keep their stored names."""
    config = files.read_json(ADAPTER_CONFIG)
    if config is None:
        message = f"{name} has no {ADAPTER_CONFIG}. Name a folder that PEFT's save_pretrained wrote."
        raise CheckpointError.of("missing_config", message)
    file = adapter_weights(files)
    if file is None:
        message = f"{name} has no {ADAPTER_WEIGHTS[0]}. Download or copy the adapter again."
        raise CheckpointError.of("missing_file", message)
    tensors = read_weight_file(files, file)
    return Checkpoint(name=name, files=files, config=config, quantization={}, tensors=tensors, is_adapter=True)
