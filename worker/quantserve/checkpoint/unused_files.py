"""Files that transformers would build a model from, and that quantserve does not use."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Files
from quantserve.checkpoint.own_code import find_own_code
from quantserve.checkpoint.shards import index_file, weight_files
from quantserve.errors import Problem

_MODEL_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForVision2Seq",
    "AutoConfig",
)


def check_unused_files(files: Files, config: dict[str, Any]) -> list[Problem]:
    problems = []
    if reference := find_own_code(files, config, _MODEL_CLASSES):
        message = (
            f"config.json: auto_map names {reference}, the checkpoint's own code, which is never run. "
            "If that code computes what the stock model does, remove auto_map from a copy of the checkpoint."
        )
        problems.append(Problem("custom_code", message + files.listing_note))
    # Without its weights, an adapter's config is only left over from merging.
    if files.has(ADAPTER_CONFIG) and any(map(files.may_exist, ADAPTER_WEIGHTS)):
        message = (
            "adapter_config.json describes a PEFT adapter beside the weights, which may or may not include it. "
            "Move the adapter_* files to a folder of their own and name it in --lora-modules. "
            "If it is merged already, remove the adapter_* files."
        )
        problems.append(Problem("unmerged_adapter", message + files.listing_note))
    if config.get("configuration_files"):
        message = (
            "config.json: configuration_files lets another file stand in for it, depending on transformers' version. "
            "Save the right one as config.json, without that key."
        )
        problems.append(Problem("invalid_config", message))
    named = config.get("transformers_weights")
    if named and named != (index_file(files) or weight_files(files)[0]):
        message = (
            f"config.json: transformers_weights names {named!r:.200}, but other weights lie beside it. "
            "Remove those, and the key."
        )
        problems.append(Problem("ambiguous_files", message))
    return problems
