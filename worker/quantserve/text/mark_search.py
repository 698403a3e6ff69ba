"""Finds the marks that a chat template writes. A tokenizer's `special` flag misses many: turns, tools and thoughts."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from quantserve.text.marks import Marks, any_of
from quantserve.text.sandbox import SandboxedTemplate
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools.prompt import CALL_MARKS, RESULT_MARKS

# Such as <|user|>, <<SYS>> and [/INST], which older vocabularies spell in several tokens.
_TAG = re.compile(r"<+[^\s<>]+>+|\[/?[A-Z][A-Z_]+\]|\[\|\w+\|\]")

_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "A question"}
_ANSWER = {"role": "assistant", "content": "An answer"}
_ID = "call00001"  # Mistral's templates want nine letters and digits
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {"city": "Rome"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "A result", "tool_call_id": _ID}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "A tool", "parameters": _PARAMETERS}}]


def find_marks(tokenizer: Tokenizer, templates: Iterable[SandboxedTemplate]) -> Marks:
    """Reads each template's own strings, and renders samples too, since some marks are put together from a role."""
    turn_texts, answer_texts, other_texts = [*RESULT_MARKS], [], [*CALL_MARKS, *tokenizer.roles.values()]
    for template in templates:
        sample = _Sampler(template, tokenizer)
        turn_texts += [sample([_USER]), sample([_SYSTEM, _USER])]
        turn_texts += [sample.added_by(_USER, [_USER, _ANSWER]), sample.added_by(_RESULT, [_USER, _CALLING])]
        answer_texts += [sample([_USER], add_generation_prompt=True), sample([_USER, _ANSWER, _USER])]
        other_texts += [sample([_USER, _CALLING, _RESULT], tools=_TOOLS), *template.literals]

    written = "\0".join([*turn_texts, *answer_texts, *other_texts])
    tokens = {name for name in tokenizer.added if name in written and not _is_ordinary_text(name)}
    tokens |= tokenizer.special.keys()
    between_tokens = any_of(tokens).sub(" ", " ".join([*turn_texts, *answer_texts]))
    names = tokens | set(_TAG.findall(between_tokens))
    return Marks(tokenizer, names, turn_marks=set(any_of(names).findall("\0".join(turn_texts))))


class _Sampler:
    def __init__(self, template: SandboxedTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._defaults = {"tools": None, "add_generation_prompt": False, **tokenizer.roles}

    def __call__(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self._template.render({**self._defaults, "messages": messages, **variables})
        except Exception:  # it has no place for this sample
            return ""

    def added_by(self, message: Any, history: list[Any]) -> str:
        before, after = self(history), self([*history, message])
        start = len(os.path.commonprefix([before, after]))  # noqa: RUF071  (these are no paths)
        return after[start:]


def _is_ordinary_text(name: str) -> bool:
    """Vocabularies are also extended with words, runs of white space and punctuation."""
    if len(name) == 1 and unicodedata.category(name).startswith("P"):
        return True
    return all(character.isalnum() or character.isspace() for character in name)
