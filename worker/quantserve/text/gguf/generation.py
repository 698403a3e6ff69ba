"""What stands in a GGUF for generation_config.json."""

from __future__ import annotations

from typing import Any

from quantserve.text.generation_file import GenerationFile
from quantserve.text.gguf.keys import END_NAMES, TextKeys, TokenType

_SAMPLING = {  # under general.sampling
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_generation_keys(keys: TextKeys) -> GenerationFile:
    values: dict[str, Any] = {"eos_token_id": end_ids(keys), "suppress_tokens": keys.array("suppress_tokens", int)}
    for key, name in _SAMPLING.items():
        value = keys.all.get(f"general.sampling.{key}")
        values[name] = float(f"{value:.6g}") if isinstance(value, float) else value  # float32 has no 0.7
    return GenerationFile(keys.file, values, [])


def end_ids(keys: TextKeys) -> list[int]:
    named = (keys.mark_id(f"{role}_token_id") for role in ("eos", "eot", "eom"))
    ids = {index for index in named if index is not None}
    ordinary = (TokenType.NORMAL, TokenType.UNUSED)
    marks = {name: index for index, name in enumerate(keys.tokens) if keys.types[index] not in ordinary}
    if "<|return|>" in marks:  # in gpt-oss, <|end|> also ends a thought
        marks.pop("<|end|>", None)
    ids.update(marks[name] for name in END_NAMES & marks.keys())
    if "</s>" in marks and keys.types[marks["</s>"]] == TokenType.CONTROL:  # to Gemma it is a tag of HTML
        ids.add(marks["</s>"])
    return sorted(ids)
