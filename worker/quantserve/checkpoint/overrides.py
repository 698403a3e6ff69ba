"""`--hf-overrides`: the config that its author means, wherever this checkpoint's writer put each key."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from quantserve.errors import Problem

Json = dict[str, Any]

_OF_THE_WHOLE = ("architectures", "model_type", "auto_map", "quantization_config", "vision_config")
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # in transformers, two names for one thing
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply_overrides(config: Json, overrides: Mapping[str, Any]) -> Json:
    """A key of the language model counts whether or not it, or the config, is under `text_config`."""
    text = language_keys(overrides)
    whole = {key: value for key, value in overrides.items() if key in _OF_THE_WHOLE}
    if isinstance(whole.get("vision_config"), dict):
        whole["vision_config"] = _section(config, "vision_config") | whole["vision_config"]
    result = _overridden(config, text) | whole
    if isinstance(config.get("text_config"), dict):
        result["text_config"] = _overridden(config["text_config"], text)
    return result


def check_overrides(config: Json, overrides: Mapping[str, Any]) -> list[Problem]:
    """Any key may be new to a config, so a slip can only be guessed at."""
    known = [*config, *_section(config, "text_config"), *_ROPE_SECTIONS, *_NOT_SCALING]
    warnings = []
    for key in language_keys(overrides):
        if key not in known and (close := difflib.get_close_matches(str(key), known, 1, cutoff=0.85)):
            message = f"--hf-overrides adds {key!r:.80}, which config.json does not have. Did you mean {close[0]}?"
            warnings.append(Problem("unknown_override", message))
    return warnings


def language_keys(overrides: Mapping[str, Any]) -> Json:
    top = {key: value for key, value in overrides.items() if key not in (*_OF_THE_WHOLE, "text_config")}
    return top | _section(overrides, "text_config")


def _overridden(config: Json, overrides: Json) -> Json:
    result = config | overrides
    if not overrides.keys() & {*_ROPE_SECTIONS, *_NOT_SCALING}:
        return result
    rope = _section(config, "rope_scaling") or _section(config, "rope_parameters")
    for name in _ROPE_SECTIONS:
        if name not in overrides:
            continue
        given = overrides[name] or {"rope_type": "default"}
        if not isinstance(given, dict):
            return result  # for the architecture to report
        if given.keys() & {"rope_type", "type"}:  # a new scaling, on the same base
            rope = {key: value for key, value in rope.items() if key in _NOT_SCALING}
        rope = rope | given
    rope = rope | {key: overrides[key] for key in _NOT_SCALING if key in overrides}
    result.pop("rope_scaling", None)
    base = {key: value for key, value in _section(config, "rope_parameters").items() if key in _NOT_SCALING}
    return result | {"rope_parameters": base | rope}


def _section(config: Mapping[str, Any], key: str) -> Json:
    value = config.get(key)
    return value if isinstance(value, dict) else {}
