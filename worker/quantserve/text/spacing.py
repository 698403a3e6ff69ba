"""Where Llama 2's tokenizer puts a space. Its config decides, and a tokenizer.json beside it is often older."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_DROP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def with_llamas_spacing(tokenizer_json: str, settings: Mapping[str, Any]) -> str:
    """As transformers' LlamaTokenizer: a space before the first word only, or with `add_prefix_space` false, none."""
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return tokenizer_json
    has_space = settings.get("add_prefix_space") is not False
    if has_space and settings.get("legacy"):  # also after each special token, as the older files say themselves
        return tokenizer_json
    saved = json.loads(tokenizer_json)
    if not saved["model"].get("byte_fallback"):  # other kinds of vocabulary borrow the class's name
        return tokenizer_json
    scheme = "first" if has_space else "never"
    saved["normalizer"] = None
    saved["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    saved["decoder"] = {"type": "Sequence", "decoders": [*_DECODERS, _DROP_FIRST_SPACE] if has_space else _DECODERS}
    return json.dumps(saved)
