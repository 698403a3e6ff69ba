"""Reads a command line as vLLM would, and writes it again as the plain flags that typer parses."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, get_type_hints

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.config_file import Entry, read_config_file
from quantserve.cli.serve_options import InspectOptions, ServeOptions
from quantserve.errors import OptionError
from quantserve.options import EngineOptions
from quantserve.settings import flag_name, parse_object, unknown_option
from quantserve.vllm_flags.carry import carry_over, ignore_or_refuse
from quantserve.vllm_flags.spelling import Flag, read_flag
from quantserve.vllm_flags.table import TRANSLATED, VLLM_FLAGS

Values = dict[str, Any]  # by a setting's name: a bool, text, a list of texts, or a dict

_SERVING_COMMANDS = ("serve", "inspect", "verify")
_GROUPS = (EngineOptions, ServeOptions, ServerOptions, ChatOptions, InspectOptions)
_DEFAULTS = {each.name: each.default for group in _GROUPS for each in fields(group)}
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _what_flags_take() -> dict[str, str]:
    kinds = {bool: "nothing", bool | None: "nothing", tuple[str, ...]: "values", dict[str, Any] | None: "json"}
    ours = {name: kinds.get(hint, "value") for group in _GROUPS for name, hint in get_type_hints(group).items()}
    theirs = {name: flag.takes for name, flag in VLLM_FLAGS.items()}
    return {**theirs, **TRANSLATED, **ours, "speculative_config": "json"}


_TAKES = _what_flags_take()


def normalize(arguments: Sequence[str]) -> list[str]:
    if not arguments or arguments[0] not in _SERVING_COMMANDS:
        return list(_with_dashes(arguments))
    command, *words = arguments
    if "--help" in words or "-h" in words:
        return [command, "--help"]
    values = _read_words(words, {})
    if "config" in values:
        values = _read_words(words, _read_file(values["config"]))
        del values["config"]
    values = carry_over(values)
    model = ["--", values.pop("model")] if "model" in values else []
    return [command, *(word for name, value in values.items() for word in _spell(name, value)), *model]


def _with_dashes(arguments: Sequence[str]) -> Iterator[str]:
    previous = None
    for word in arguments:
        flag = read_flag(word)
        if previous == "--api-key" and flag:
            raise _no_value("api_key", word)
        name, equals, value = word.partition("=")
        previous = name.replace("_", "-") + equals + value if flag else word
        yield previous


def _read_words(words: Sequence[str], from_file: Values) -> Values:
    """A later flag replaces an earlier one, except that lists grow and dotted keys are merged."""
    flags = list(map(read_flag, words))
    # Otherwise the last word of `--api-key KEY MODEL` would be a key.
    model_is_named = flags[:1] == [None] or any(flag and flag.name in ("model", "config") for flag in flags)
    values: Values = {}
    models: list[str] = []
    rest = deque(words)
    while rest:
        word = rest.popleft()
        flag = read_flag(word)
        if flag is None:
            if word != "--":
                models.append(word)
            continue
        if flag.keys and flag.name in from_file:
            values.setdefault(flag.name, from_file[flag.name])
        _read_flag(flag, rest, values, takes_several=model_is_named)
        if "model" in values:
            models.append(values.pop("model"))
    if len(named := list(dict.fromkeys(models))) > 1:
        raise OptionError(f"Two models were named, {named[0]} and {named[1]}. Name one.")
    return from_file | values | ({"model": named[0]} if named else {})


def _read_flag(flag: Flag, rest: deque[str], values: Values, *, takes_several: bool) -> None:
    """Takes the flag's values from the start of `rest`."""
    name, is_on = _known_name(flag)
    if _TAKES[name] == "nothing":
        _set_switch(values, name, is_on)
        # --verify=false would pass the operator's guard on --no-verify.
        if flag.value is not None or (rest and rest[0].lower() in ("true", "false")):
            raise OptionError(f"{flag_name(name)} takes no value. To turn it off, use {flag_name(f'no_{name}')}.")
        return
    if flag.value is None and (not rest or read_flag(rest[0])):
        raise _no_value(name, rest[0] if rest else None)
    words = [rest.popleft() if flag.value is None else flag.value]
    while _TAKES[name] == "values" and takes_several and rest and not rest[0].startswith("-"):
        words.append(rest.popleft())
    _set_value(values, flag, words)


def _read_file(path: str) -> Values:
    values: Values = {}
    for entry in read_config_file(path):
        try:
            _read_entry(entry, values)
        except OptionError as error:
            raise OptionError(f"{path}, line {entry.line}: {error}") from None
    return values


def _read_entry(entry: Entry, values: Values) -> None:
    flag = read_flag(f"--{entry.key.removeprefix('--')}")
    if flag is None or flag.value is not None or flag.name == "config":
        raise OptionError(f"{entry.key.partition('=')[0]!r:.80} is no flag that a file can set.")
    name, is_on = _known_name(flag)
    if _TAKES[name] == "nothing":
        said = _SWITCH_WORDS.get(" ".join(entry.words).lower())
        _set_switch(values, name, said in (is_on, None))
        if said is None:
            raise OptionError(f"{flag_name(name)} is true or false, not {' '.join(entry.words)!r:.80}.")
    elif name == "verify_checks":  # the one list that is a single JSON value
        is_text = len(entry.words) == 1 and entry.words[0].lstrip().startswith("[")
        values[name] = entry.words[0] if is_text else f"[{','.join(entry.words)}]"
    elif len(entry.words) == 1 or _TAKES[name] == "values":
        _set_value(values, flag, entry.words)
    else:
        raise OptionError(f"{flag_name(name)} takes one value, not a list of {len(entry.words)}.")


def _known_name(flag: Flag) -> tuple[str, bool]:
    """The setting, and False if a "no-" turns it off."""
    name = flag.name
    if name not in _TAKES and _TAKES.get(name.removeprefix("no_")) == "nothing":
        name = name.removeprefix("no_")
    if name not in _TAKES:
        raise unknown_option(name, [known for known in _TAKES if known not in VLLM_FLAGS], _as_typed)
    is_refused = name in VLLM_FLAGS and not VLLM_FLAGS[name].why_ignored  # which has a better message
    if flag.keys and _TAKES[name] != "json" and not is_refused:
        raise OptionError(f"{flag_name(name)} takes no JSON, so it has no key {flag.keys[0]!r:.80}.")
    return name, name == flag.name


def _as_typed(name: str) -> str:
    """A short flag keeps its one dash as an underscore."""
    return name.replace("_", "-") if name.startswith("_") else flag_name(name)


def _set_switch(values: Values, name: str, is_on: bool) -> None:
    if is_on and name in VLLM_FLAGS and VLLM_FLAGS[name].remedy:
        ignore_or_refuse(name, True)  # now, since the words after it may be its values
    values[name] = is_on


def _set_value(values: Values, flag: Flag, words: list[str]) -> None:
    if _TAKES[flag.name] == "values":
        values[flag.name] = [*values.get(flag.name, []), *words]
    elif flag.keys:
        try:
            values[flag.name] = _with_key(parse_object(values.get(flag.name, {})), flag.keys, words[0])
        except ValueError as error:
            raise OptionError(f"{flag_name(flag.name)} {error}.") from None
    else:
        values[flag.name] = words[0]


def _with_key(whole: Any, keys: Sequence[str], word: str) -> dict[str, Any]:
    """As in vLLM, a value is JSON if it parses, and a key that ends in + adds words to a list."""
    key, *inner = keys
    whole = whole if isinstance(whole, dict) else {}
    if inner:
        return whole | {key: _with_key(whole.get(key), inner, word)}
    if key.endswith("+"):
        listed = whole.get(key[:-1])
        return whole | {key[:-1]: (listed if isinstance(listed, list) else []) + word.split(",")}
    try:
        return whole | {key: json.loads(word.lower() if word in ("True", "False") else word)}
    except ValueError:
        return whole | {key: word}


def _no_value(name: str, following: str | None) -> OptionError:
    """As after `--api-key $UNSET`."""
    taken = f", and would take the flag {following.partition('=')[0]} for one" if following else ""
    return OptionError(f"{flag_name(name)} has no value{taken}. Give it one.")


def _spell(name: str, value: Any) -> list[str]:
    if _TAKES[name] == "nothing":
        return [] if value is _DEFAULTS[name] else [flag_name(name if value else f"no_{name}")]
    if isinstance(value, dict):
        value = json.dumps(value)
    return [f"{flag_name(name)}={each}" for each in (value if isinstance(value, list) else [value])]
