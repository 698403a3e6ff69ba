"""What a model says about how it should be sampled and where it ends."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantserve.text.files import read_settings
from quantserve.text.tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationDefaults:
    stop_token_ids: frozenset[int]
    sampling: dict[str, Any]  # by the names of a request's fields


def load_generation_defaults(folder: Path, tokenizer: Tokenizer | None) -> GenerationDefaults:
    generation, config = read_settings(folder / "generation_config.json"), read_settings(folder / "config.json")
    # These files often disagree, and a model that misses its end token rambles on. So any of them counts.
    stops = set(tokenizer.end_ids if tokenizer else ())
    for settings in (generation, config, config.get("text_config") or {}):
        ids = settings.get("eos_token_id")
        stops.update(token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int))
    sampling = {name: generation[name] for name in _SAMPLING if isinstance(generation.get(name), int | float)}
    if "top_k" in sampling:
        sampling["top_k"] = max(int(sampling["top_k"]), 0)
    if isinstance(generation.get("max_new_tokens"), int):
        sampling["max_tokens"] = generation["max_new_tokens"]
    return GenerationDefaults(frozenset(token for token in stops if token >= 0), sampling)
