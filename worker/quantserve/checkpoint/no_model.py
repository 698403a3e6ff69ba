"""Says what a folder holds, where that is not a model."""

from __future__ import annotations

import os
import re
from pathlib import Path

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files, LocalFiles, adapter_weights
from quantserve.errors import CheckpointError

_USE_SAFETENSORS = "Use the model's safetensors checkpoint, with --quantization if need be"
_MISTRAL = "Mistral's own layout, which is not read. Use the model's transformers files"
_OTHER_THINGS = {
    r"adapter_config\.json": "a LoRA adapter's, whose adapter_model.safetensors is missing. Download it again",
    r".*\.gguf[-.](part|split)\w*(-\w+)?": "a piece of a GGUF file. Join the pieces in their order with `cat`",
    r".*\.gguf": "not taken for a model. If it is one, name the file itself, or write OWNER/NAME:FILE.gguf on the hub",
    r".*\.distcp": "a part of FSDP's sharded state. Gather it with `accelerate merge-weights`",
    r"zero_to_fp32\.py|.*_states\.pt": "from DeepSpeed's sharded state. Gather that with zero_to_fp32.py",
    r".*\.(onnx|h5|msgpack|nemo|engine)|openvino.*|ggml.*": f"for another runtime. {_USE_SAFETENSORS}",
    r"(?!training_args|optimizer|scheduler|scaler|rng_state).*\.(bin|pt|pth|ckpt)": (
        "not named as a model's weights are. If it is a state_dict, name it pytorch_model.bin"
    ),
}


def no_weights(files: Files) -> CheckpointError:
    if adapter := adapter_weights(files):
        message = (
            f"{adapter} is a LoRA adapter, not a model. "
            "Serve it by its own name, which brings its base, or give it in --lora-modules."
        )
        return CheckpointError.of("is_adapter", message)
    names = files.names()
    for pattern, what in _OTHER_THINGS.items():
        for name in names:
            if re.fullmatch(pattern, name, re.IGNORECASE):
                return CheckpointError.of("unsupported_format", f"{name} is {what}.")
    remedy = DOWNLOAD_AGAIN
    if isinstance(files, LocalFiles):
        remedy = _look_around(files.folder) or remedy
    return CheckpointError.of("missing_file", f"There is no model.safetensors, nor shards of one. {remedy}")


def no_config(model: str, files: Files) -> CheckpointError:
    remedy = DOWNLOAD_AGAIN
    if files.has("params.json"):
        remedy = f"Its params.json is {_MISTRAL}."
    elif files.has("trainer_state.json"):
        remedy = "The trainer saved only the weights. Copy config.json and the tokenizer from the base model."
    return CheckpointError.of("missing_config", f"{model} has no config.json. {remedy}")


def mistral_layout(name: str) -> CheckpointError:
    return CheckpointError.of("unsupported_format", f"{name} is in {_MISTRAL}, model*.safetensors.")


def _look_around(folder: Path) -> str | None:
    if broken := [path for path in folder.glob("*") if not os.path.exists(path)]:
        return f"{broken[0].name} is a link to a file that is not there. Copy or mount the files that links point to."
    if inner := sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]):
        return f"Name the folder that holds the model, such as {inner[-1].parent}."
    if sharded := next(folder.glob("*/*.distcp"), None):
        return f"{sharded.parent.name} holds FSDP's sharded state. Gather it with `accelerate merge-weights`."
    return None
