"""The texts of the regression gate, cut into passages that any model can score."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from quantserve.kube import Object
from quantserve_operator.model import digest
from quantserve_operator.status import Cause

# A prompt's first token has no probability, and only some tokenizers put a BOS there. So this goes first, unscored.
LEAD_IN = "Text:\n"

# In bytes and not in tokens, so that revisions with different tokenizers get the same passages.
_PASSAGE_BYTES = 1000
_UP_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Texts:
    name: str  # as a message says it
    digest: str
    passages: list[str] = field(compare=False, repr=False)


@cache
def built_in_texts() -> Texts:
    text = resources.files("quantserve.quality").joinpath("texts/evaluation.txt").read_text(encoding="utf-8")
    return _cut("the built-in text", [text])


def read_config_map(name: str, body: Object | None) -> Texts | Cause:
    if body is None:
        remedy = f"Create it: kubectl create configmap {name} --from-file=FOLDER"
        return Cause(reason="TextsNotFound", message=f"There is no ConfigMap {name} in this namespace. {remedy}")
    entries = dict(sorted(body.get("data", {}).items()))
    # UTF-16 without a BOM is valid UTF-8, with NULs.
    if binary := [*body.get("binaryData", {}), *(key for key, text in entries.items() if "\0" in text)]:
        message = f"The entry {binary[0]} of the ConfigMap {name} is not UTF-8 text. Save it as UTF-8."
        return Cause(reason="TextsInvalid", message=message)
    texts = _cut(f"the texts of the ConfigMap {name}", entries.values())
    if not texts.passages:
        message = f"The ConfigMap {name} holds no text. Give it a few thousand words like those that the model serves."
        return Cause(reason="TextsInvalid", message=message)
    return texts


def _cut(name: str, texts: Iterable[str]) -> Texts:
    passages = [passage for text in texts for passage in _passages(text)]
    return Texts(name=name, digest=digest(json.dumps([LEAD_IN, passages]), 12), passages=passages)


def _passages(text: str) -> Iterator[str]:
    """Each ends with a whole word, where the text has spaces."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    start = 0
    while start < len(text):
        piece = text[start : start + _PASSAGE_BYTES].encode()[:_PASSAGE_BYTES].decode(errors="ignore")
        if start + len(piece) < len(text) and (words := _UP_TO_LAST_WORD.match(piece)):
            piece = words[0]
        start += len(piece)
        if passage := piece.strip():
            yield passage
