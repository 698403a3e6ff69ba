"""What a model says about how it should be sampled and where it ends."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantserve.errors import CheckpointError, InvalidRequest
from quantserve.options import TextOptions
from quantserve.sampling import MAX_TOKENS, PARAMETERS
from quantserve.text.files import read_settings
from quantserve.text.generation_file import GenerationFile, read_generation_file
from quantserve.text.gguf.generation import read_generation_keys
from quantserve.text.gguf.keys import TextKeys
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools import choose_format

_MARK = re.compile(rb"<.+>|\[.+\]")
_THE_MODELS = TextOptions()
_ANSWER = "1234"
_ONE_TURN = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER})

# What else makes transformers choose other tokens, with the value at which each does nothing.
_NOT_APPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": None,
    "token_healing": False,
    "watermarking_config": None,
}
_NOT_APPLIED_TO_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_NOT_APPLIED_TO_GREEDY = {"penalty_alpha": 0}
GENERATION_KEYS = (
    *(name for name, parameter in PARAMETERS.items() if parameter.in_generation_config),
    *("max_new_tokens", "do_sample", "eos_token_id", "stop_strings", "suppress_tokens"),
)


@dataclass(frozen=True)
class GenerationDefaults:
    stop_token_ids: frozenset[int]
    sampling: dict[str, Any]  # by the names of a request's fields
    suppressed_ids: frozenset[int] = frozenset()  # these are never sampled


def load_generation_defaults(
    model: Path | TextKeys, tokenizer: Tokenizer | None, options: TextOptions = _THE_MODELS
) -> GenerationDefaults:
    """The model's end ids always count. Its other keys need be usable only if they are used."""
    if isinstance(model, TextKeys):
        model_file = read_generation_keys(model)
        stop_token_ids = model_file.token_ids("eos_token_id")
        if tokenizer:
            stop_token_ids |= tokenizer.end_ids
    else:
        model_file = read_generation_file(model)
        stop_token_ids = _end_ids(model_file, model, tokenizer)
    problems = model_file.problems
    overrides = GenerationFile("--override-generation-config", options.override_generation_config or {}, problems)
    files = [overrides]
    if options.own_sampling:
        files.insert(0, model_file.without(overrides.values))
    elif options.generation_config != "vllm":
        other = read_generation_file(Path(options.generation_config)).without(overrides.values)
        files.insert(0, replace(other, name=f"{options.generation_config}/{other.name}", problems=problems))

    sampling: dict[str, Any] = {}
    suppressed_ids: frozenset[int] = frozenset()
    for file in files:
        suppressed_ids |= file.token_ids("suppress_tokens")
        stop_token_ids |= _stop_string_ids(file, tokenizer)
        sampling |= _sampling(file)
        _refuse_the_rest(file)
    stop_token_ids |= overrides.token_ids("eos_token_id")
    _refuse_unknown(overrides)
    if problems:
        raise CheckpointError(problems)
    return GenerationDefaults(stop_token_ids, sampling, suppressed_ids)


def turn_end_ids(template: ChatTemplate | None, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The marks that end an answer or calls. Fine-tunes often list only their base model's end token."""
    if template is None or tokenizer is None:
        return frozenset()
    tool_format, _ = choose_format("auto", template.source)
    added = tokenizer.added
    after_calls = {added[mark] for mark in tool_format.end_marks if mark in added}
    within_turn = {added[mark] for mark in tool_format.marks if mark in added}  # harmony's <|end|> follows thoughts too
    return (_after_answer(template, tokenizer) - within_turn) | after_calls


def _after_answer(template: ChatTemplate, tokenizer: Tokenizer) -> frozenset[int]:
    try:
        ids = template.encode(_ONE_TURN, add_generation_prompt=False)
    except InvalidRequest:
        return frozenset()
    text = b""
    opener = None
    for token in ids:
        if _is_mark(tokenizer, token):
            if text.rstrip().endswith(_ANSWER.encode()):
                return frozenset([token]) - {opener}  # that would be the next answer's beginning
            opener = token
        text += tokenizer.token_bytes(token)
    return frozenset()


def _end_ids(file: GenerationFile, folder: Path, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Those of transformers. A converter may leave any other source stale, so no word is taken from one."""
    listed = file.token_ids("eos_token_id")
    if tokenizer is None:
        return listed or _config_end_ids(file, folder)
    if listed:
        return listed | _marks(tokenizer, tokenizer.end_ids)
    return tokenizer.end_ids | _marks(tokenizer, _config_end_ids(file, folder))


def _config_end_ids(file: GenerationFile, folder: Path) -> frozenset[int]:
    config = GenerationFile.of_model_config(read_settings(folder / "config.json"), file.problems)
    return config.token_ids("eos_token_id")


def _marks(tokenizer: Tokenizer, ids: frozenset[int]) -> frozenset[int]:
    return frozenset(token for token in ids if _is_mark(tokenizer, token))


def _is_mark(tokenizer: Tokenizer, token: int) -> bool:
    """By its spelling, since tokenizers disagree on which tokens to flag as special."""
    return bool(_MARK.fullmatch(tokenizer.token_bytes(token).strip()))


def _stop_string_ids(file: GenerationFile, tokenizer: Tokenizer | None) -> frozenset[int]:
    strings = file.values.get("stop_strings") or []
    special = tokenizer.special if tokenizer else {}
    ids = set()
    for string in strings if isinstance(strings, list) else [strings]:
        if isinstance(string, str) and string in special:
            ids.add(special[string])
        else:
            file.refuse_unapplied("stop_strings")
    return frozenset(ids)


def _sampling(file: GenerationFile) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for name, parameter in PARAMETERS.items():
        if parameter.in_generation_config and file.has(name):
            sampling[name] = file.number(name, parameter)
    if not file.flag("do_sample", True):
        sampling["temperature"] = 0.0
    if file.has("max_new_tokens"):
        sampling["max_tokens"] = file.number("max_new_tokens", MAX_TOKENS)
    return sampling


def _refuse_the_rest(file: GenerationFile) -> None:
    # Where the file does not say, we sample and transformers is greedy, so both kinds count.
    not_applied = dict(_NOT_APPLIED)
    if file.flag("do_sample", True):
        not_applied |= _NOT_APPLIED_TO_SAMPLING
    if not file.flag("do_sample", False):
        not_applied |= _NOT_APPLIED_TO_GREEDY
    for key, neutral in not_applied.items():
        if file.asks_for(key, neutral):
            file.refuse_unapplied(key)


def _refuse_unknown(overrides: GenerationFile) -> None:
    """A model's file has many keys that mean nothing here, but whoever types one means something by it."""
    for key in overrides.values:
        if key not in (*GENERATION_KEYS, *_NOT_APPLIED, *_NOT_APPLIED_TO_SAMPLING, *_NOT_APPLIED_TO_GREEDY):
            overrides.refuse(key, f"the keys that have a default are {', '.join(GENERATION_KEYS)}", "invalid_option")
