"""One file for each architecture, found by listing this package. Each has `NAMES`, `MODEL_TYPES` and `describe`.

One that reads `per_layer_config`, which is refused in the others, also sets `READS_PER_LAYER_CONFIG`.
One that cannot generate sets `IS_ENCODER`.
"""

from __future__ import annotations

import functools
import importlib
import json
import pkgutil
import re
from collections.abc import Iterable
from types import ModuleType

from quantserve.errors import CheckpointError
from quantserve.models.describe.config import Config
from quantserve.models.nearest import Comparison, compare

# transformers saves the name of the model's class, which may be one that a trainer put around it.
_SHARDED = re.compile("^(FSDP)+")
_WRAPPERS = (
    "AutoModelForCausalLM",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "OptimizedModule",
    "PeftModelForCausalLM",
)


def is_encoder(config: Config) -> bool:
    model_type = str(config.values.get("model_type") or "").lower()
    return any(model_type in module.MODEL_TYPES for module in _modules() if hasattr(module, "IS_ENCODER"))


@functools.cache
def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{entry.name}") for entry in pkgutil.iter_modules(__path__)]


def find_architecture(config: Config, tensors: Iterable[str] = ()) -> ModuleType:
    """`model_type` decides, as in transformers. `architectures` tells a language model from, say, a classifier.

    The tensors' names serve only to explain a refusal.
    """
    modules = _modules()
    by_name = {name.lower(): module for module in modules for name in module.NAMES}
    by_type = {model_type: module for module in modules for model_type in module.MODEL_TYPES}

    names = [name for name in config.items("architectures", str, []) if name not in _WRAPPERS]
    plain = [_SHARDED.sub("", name).lower() for name in names]
    named = [by_name[name] for name in plain if name in by_name]
    model_type = str(config.values.get("model_type") or "").lower()
    if model_type in by_type and (named or not names):
        return by_type[model_type]
    if named and not model_type and not hasattr(named[0], "IS_ENCODER"):
        return named[0]

    if not names and not model_type:
        raise _unsupported("names neither an architecture nor a model_type. Restore it from the model's source.")
    if named or not names:
        subject = f"has the model_type {model_type!r:.80}"
    else:
        subject = f"names the architecture {', '.join(names)[:200]}"
    comparison = compare(config.values, tensors, by_type)
    if model_type in by_type:
        raise _unsupported(f"{subject}, {_another_head(comparison, by_type[model_type].NAMES[0])}")
    is_only_an_encoder = "an encoder" in comparison.lacking and "cross-attention" not in comparison.lacking
    if is_only_an_encoder or "bert" in model_type:
        remedy = "Choose a model from docs/embeddings.md."
        raise _unsupported(f"{subject}, an encoder of another kind than BERT and XLM-RoBERTa. {remedy}")
    explanation = _needs_and_nearest(comparison, by_type[comparison.nearest].NAMES[0])
    if named and not comparison.lacking:
        explanation += (
            " model_type decides what is computed, whatever architectures says: "
            f"if this is a plain {named[0].NAMES[0]}, set it to {named[0].MODEL_TYPES[0]!r}."
        )
    raise _unsupported(f"{subject}, {explanation}")


def _needs_and_nearest(comparison: Comparison, nearest: str) -> str:
    choose = f"Choose a model of the nearest architecture, {nearest}, or another from docs/models.md."
    if comparison.lacking:
        return f"which needs what quantserve lacks: {', '.join(comparison.lacking)}. {choose}"
    if comparison.extra:
        return f"which needs a family of its own, with {' and '.join(comparison.extra)}. {choose}"
    return f"which needs a family of its own. {choose}"


def _another_head(comparison: Comparison, plain: str) -> str:
    """The family is ours, but the class is not its language model."""
    needs = f" It needs what quantserve lacks: {', '.join(comparison.lacking)}." if comparison.lacking else ""
    override = json.dumps({"architectures": [plain]})
    return (
        f"but of that family quantserve runs only {plain}.{needs} "
        f"If the name is a trainer's for the plain model, pass --hf-overrides '{override}'."
    )


def _unsupported(what: str) -> CheckpointError:
    return CheckpointError.of("unsupported_architecture", f"config.json {what}")
