"""adapter_config.json. An option that we do not know may change the function, so it is refused when it is set."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantserve.errors import CheckpointError, Problem

MERGE = "Merge the adapter into its base (PEFT's merge_and_unload), and serve the result."

# What these do is in the tensors, or matters only while training.
_PASSED = """
    auto_mapping base_model_name_or_path revision peft_version inference_mode lora_dropout runtime_config
    layers_pattern ensure_weight_tying bias lora_bias fan_in_fan_out megatron_core qalora_group_size eva_config
    merge_weights
"""
_READ = """
    peft_type task_type init_lora_weights r lora_alpha use_rslora use_dora rank_pattern alpha_pattern
    target_modules exclude_modules layers_to_transform modules_to_save
"""
_KNOWN = {*_PASSED.split(), *_READ.split()}
_INITS_THAT_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora")


@dataclass(frozen=True, kw_only=True)
class PeftConfig:
    rank: float
    alpha: float
    use_rslora: bool
    use_dora: bool
    targets: re.Pattern[str] | None  # None if other options narrow them down
    saved_modules: re.Pattern[str]
    rank_pattern: Mapping[re.Pattern[str], float]
    alpha_pattern: Mapping[re.Pattern[str], float]

    def rank_of(self, module: str) -> float:
        return _first_match(self.rank_pattern, module, self.rank)

    def surely_adapts(self, module: str) -> bool:
        return self.targets is not None and bool(self.targets.fullmatch(module))

    def replaces(self, module: str) -> bool:
        return bool(self.saved_modules.fullmatch(module))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _first_match(self.alpha_pattern, module, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft_config(saved: Mapping[str, Any]) -> PeftConfig:
    if problems := _unsupported(saved):
        raise CheckpointError(problems)
    is_narrowed = saved.get("layers_to_transform") is not None or saved.get("exclude_modules")
    return PeftConfig(
        rank=_number("r", saved.get("r", 8)),
        alpha=_number("lora_alpha", saved.get("lora_alpha", 8)),
        use_rslora=_flag("use_rslora", saved.get("use_rslora")),
        use_dora=_flag("use_dora", saved.get("use_dora")),
        targets=None if is_narrowed else _modules("target_modules", saved.get("target_modules") or []),
        saved_modules=_modules("modules_to_save", saved.get("modules_to_save") or []),
        rank_pattern=_patterns("rank_pattern", saved.get("rank_pattern") or {}),
        alpha_pattern=_patterns("alpha_pattern", saved.get("alpha_pattern") or {}),
    )


def _unsupported(saved: Mapping[str, Any]) -> list[Problem]:
    kind, task, init = saved.get("peft_type"), saved.get("task_type"), saved.get("init_lora_weights")
    if kind != "LORA":
        return [Problem("unsupported_adapter", f"Its peft_type is {kind!r:.80}, and only LORA is served. {MERGE}")]
    messages = [
        f"It sets {key!r:.80}, which quantserve does not apply. {MERGE}"
        for key, value in saved.items()
        if value and key not in _KNOWN
    ]
    if task not in (None, "CAUSAL_LM"):
        messages.append(f"Its task_type is {task!r:.80}, and only CAUSAL_LM is served. Choose another adapter.")
    if init not in _INITS_THAT_LEAVE_THE_BASE:
        messages.append(
            f"Its init_lora_weights is {init!r:.80}, which may have changed the base that it was trained on. "
            "Save it again with path_initial_model_for_weight_conversion, or merge it."
        )
    return [Problem("unsupported_adapter", message) for message in messages]


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool | None):
        raise _invalid(key, "true or false")
    return bool(value)


def _modules(key: str, given: Any) -> re.Pattern[str]:
    """One regular expression for whole names, or a list of endings."""
    try:
        return re.compile(given if isinstance(given, str) else rf"(.*\.)?({'|'.join(map(re.escape, given))})")
    except (TypeError, re.error):
        raise _invalid(key, "a list of modules' names, or a regular expression") from None


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 2**31:
        raise _invalid(key, "a positive number")
    return value


def _patterns(key: str, given: Any) -> dict[re.Pattern[str], float]:
    """Each must match a module's whole name, or an ending that follows a dot."""
    try:
        return {re.compile(rf"(.*\.)?({pattern})"): _number(key, value) for pattern, value in given.items()}
    except (AttributeError, re.error):
        raise _invalid(key, "a map from regular expressions to numbers") from None


def _first_match(patterns: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if pattern.fullmatch(module)), default)


def _invalid(key: str, wanted: str) -> CheckpointError:
    message = f"{key} in adapter_config.json must be {wanted}. Use the config that PEFT saved with these weights."
    return CheckpointError.of("invalid_config", message)
