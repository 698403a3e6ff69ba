"""From settings that may be vLLM's to ours, for the commands and `Engine` alike."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from quantserve.errors import OptionError
from quantserve.escaping import escape_line
from quantserve.settings import flag_name, parse_count, parse_object
from quantserve.vllm_flags.table import (
    EXAMPLE_TEMPLATES,
    IGNORED_DRAFT_KEYS,
    IGNORED_DRAFT_METHODS,
    IGNORED_DRAFT_NAMES,
    VLLM_FLAGS,
)

_OLD_LIMITS = re.compile(r"\w+=\d+(, ?\w+=\d+)*")
_TASKS = {
    "auto": {},
    "generate": {"runner": "generate"},
    **{name: {"convert": "embed"} for name in ("embed", "embedding")},
    **{name: {"convert": "classify"} for name in ("score", "classify")},
}


def carry_over(given: Mapping[str, Any]) -> dict[str, Any]:
    """Values are a command line's text or Python's own. Prints one line for each flag that is ignored or changed."""
    values = dict(given)
    for name in given:
        if name in VLLM_FLAGS and (value := values.pop(name)) is not None:
            ignore_or_refuse(name, value)
    for translate in (_data_parallel, _task, _rope, _image_limit, _example_template, _speculation):
        translate(values)
    return values


def ignore_or_refuse(name: str, value: Any) -> None:
    flag = VLLM_FLAGS[name]
    choices = ", ".join(flag.harmless)
    if name.endswith("_plugin") and isinstance(value, str):
        value = os.path.basename(value)  # wherever it was downloaded to
    if flag.harmless and flag.takes == "json":
        for key in _take({name: value}, name, parse_object):
            if key not in flag.harmless:
                raise OptionError(f"{flag_name(name)} may set only {choices}, not {key!r:.80}. {flag.remedy}.")
    elif flag.harmless and str(value).lower() not in flag.harmless:
        raise OptionError(f"{flag_name(name)} must be one of {choices}, not {value!r:.80}. {flag.remedy}.")
    if flag.why_ignored:
        _ignore(flag_name(name), flag.why_ignored)
    elif value is not False:
        raise OptionError(f"{flag_name(name)} is a flag of vLLM's that quantserve does not have. {flag.remedy}.")


def _data_parallel(values: dict[str, Any]) -> None:
    """The same devices serve, and a mixture of experts needs them all to fit."""
    copies = _take(values, "data_parallel_size", parse_count)
    if copies in (None, 1):
        return
    tensor = _take(values, "tensor_parallel_size", parse_count)
    ranks = values["tensor_parallel_size"] = copies * (1 if tensor is None else tensor)
    _say(f"--data-parallel-size {copies} is served as one replica on the same devices: --tensor-parallel-size {ranks}.")


def _task(values: dict[str, Any]) -> None:
    task = (_take(values, "task", str) or "auto").lower()
    if task not in _TASKS:
        raise OptionError(f"--task must be one of {', '.join(_TASKS)}, not {task!r:.80}.")
    for name, value in _TASKS[task].items():
        if values.get(name) not in (None, "auto", "none", value):
            raise OptionError(f"--task {task} means {flag_name(name)} {value}. Give one of the two.")
        values[name] = value


def _rope(values: dict[str, Any]) -> None:
    rope = {
        "rope_scaling": _take(values, "rope_scaling", parse_object),
        "rope_theta": _take(values, "rope_theta", float),
    }
    rope = {key: value for key, value in rope.items() if value is not None}
    if rope:
        values["hf_overrides"] = (_take(values, "hf_overrides", parse_object) or {}) | rope


def _image_limit(values: dict[str, Any]) -> None:
    limits = _take(values, "limit_mm_per_prompt", _parse_limits) or {}
    images = limits.pop("image", None)
    if isinstance(images, Mapping):  # its other keys size vLLM's trial run
        images = images.get("count")
    if images is not None:
        values.setdefault("max_images", images)
    for kind, limit in limits.items():
        if kind not in ("video", "audio"):
            raise OptionError(f"--limit-mm-per-prompt limits image, video and audio, not {kind!r:.80}.")
        if limit:
            _ignore(f'"{kind}" in --limit-mm-per-prompt', f"{kind} is a 400")


def _parse_limits(value: Any) -> dict[str, Any]:
    """Model cards still have vLLM's earlier form, image=4,video=0."""
    if isinstance(value, str) and _OLD_LIMITS.fullmatch(value):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)}
    return parse_object(value)


def _example_template(values: dict[str, Any]) -> None:
    path = str(values.get("chat_template"))
    if path.removeprefix("./") in EXAMPLE_TEMPLATES and not os.path.lexists(path):
        del values["chat_template"]
        _say(f"--chat-template {path} is a file of vLLM's that is not here. The model's own template is used.")


def _speculation(values: dict[str, Any]) -> None:
    config = _take(values, "speculative_config", parse_object)
    if config is None:
        return
    method = str(config.get("method")).lower()
    if kind := _lacking_drafts(method, config.get("model")):
        _ignore("--speculative-config", f"there are no {kind} drafts, and answers are the same without them")
        return
    for key in IGNORED_DRAFT_KEYS:
        if config.pop(key, None) is not None:
            _ignore(f'"{key}" in --speculative-config', "drafts run as the model does")
    if method.endswith("mtp"):  # vLLM has a name for each family's head
        config["method"] = "mtp"
    if config.get("model") == values.get("model") and method.endswith("mtp"):
        config.pop("model", None)
    values["speculative_config"] = config


def _lacking_drafts(method: str, model: Any) -> str | None:
    """The kind of drafts that is asked for, if we cannot make them."""
    if method in IGNORED_DRAFT_METHODS:
        return method
    if method not in ("none", "mtp") or not isinstance(model, str):
        return None
    name = os.path.basename(model.rstrip("/")).lower()
    return next((kind for kind, pattern in IGNORED_DRAFT_NAMES.items() if re.search(pattern, name)), None)


def _take(values: dict[str, Any], name: str, parse: Callable[[Any], Any]) -> Any:
    value = values.pop(name, None)
    if value is None:
        return None
    try:
        return parse(value)
    except (TypeError, ValueError) as error:
        why = "must be a number" if parse is float else error
        raise OptionError(f"{flag_name(name)} {why}, not {value!r:.200}.") from None


def _ignore(what: str, why: str) -> None:
    _say(f"{what} has no effect and is ignored: {why}.")


def _say(line: str) -> None:
    print(escape_line(line), file=sys.stderr)
