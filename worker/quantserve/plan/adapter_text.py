"""A fine-tune is often taught another template than its base has, or another token to end with."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from quantserve.checkpoint import side_files
from quantserve.errors import CheckpointError
from quantserve.models.adapters.spec import AdapterSpec
from quantserve.plan.adapters import about_adapter
from quantserve.plan.plan import Plan
from quantserve.text.template import ChatTemplate, find_templates, load_chat_template
from quantserve.text.tokenizer import Tokenizer, has_tokenizer, load_tokenizer

_TEXT_FILES = ("*token*", "*template*", "vocab.*", "merges.txt", "additional_chat_templates/*")


@dataclass(frozen=True, kw_only=True)
class AdapterText:
    template: ChatTemplate | None
    end_ids: frozenset[int]  # beside the base's


class AdapterTexts:
    """`tokenizer` and `template` are the base's."""

    def __init__(
        self, plan: Plan, tokenizer: Tokenizer | None, template: ChatTemplate | None, *, keeps_template: bool
    ) -> None:
        self._read = partial(_read, plan=plan, tokenizer=tokenizer, template=template, keeps_template=keeps_template)
        # A team's adapters mostly have the same files, which take a second to read.
        self._known: WeakValueDictionary[bytes, AdapterText] = WeakValueDictionary()

    def read(self, adapter: AdapterSpec) -> AdapterText:
        folder = side_files(adapter.checkpoint.name, adapter.checkpoint.commit)
        digest = digest_of_text_files(folder)
        text = self._known[digest] = self._known.get(digest) or self._read(folder)
        return text


def load_adapter_texts(
    plan: Plan, tokenizer: Tokenizer | None, template: ChatTemplate | None, *, keeps_template: bool
) -> dict[str, AdapterText]:
    """Those of the plan's adapters. Faults end in its `problems`."""
    reader = AdapterTexts(plan, tokenizer, template, keeps_template=keeps_template)
    texts = {}
    for name, adapter in plan.adapters.items():
        try:
            texts[name] = reader.read(adapter)
        except CheckpointError as error:
            plan.problems += about_adapter(name, error.problems)
    return texts


def digest_of_text_files(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()}):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def _read(
    folder: Path, plan: Plan, tokenizer: Tokenizer | None, template: ChatTemplate | None, keeps_template: bool
) -> AdapterText:
    if tokenizer is None:
        return AdapterText(template=None, end_ids=frozenset())
    own = load_tokenizer(folder) if has_tokenizer(folder) else None
    if own is not None:
        _check_same_tokens(own, tokenizer, plan.vocab_size)
    if own is None or own.roles == tokenizer.roles:
        own = tokenizer  # so that no second vocabulary stays in memory
    if not keeps_template and "default" in find_templates(folder):
        template = load_chat_template(folder, own)
    return AdapterText(template=template, end_ids=own.end_ids - tokenizer.end_ids)


def _check_same_tokens(own: Tokenizer, base: Tokenizer, vocab_size: int) -> None:
    """Trainers add a token for padding, which no text holds."""
    padding = {own.roles.get("pad_token")} - {own.roles.get("eos_token")}
    for name, token in own.added.items():
        if token < vocab_size and name not in padding and base.token_name(token) != name:
            message = (
                f"Its tokenizer has {name!r:.80} as token {token}, and the base's does not. "
                "Serve the adapter as the model, or name its folder in --tokenizer."
            )
            raise CheckpointError.of("adapter_mismatch", message)
