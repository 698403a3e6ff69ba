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
from quantserve.text.tools import MARKUP, MARKUP_IN_A_TURN
from quantserve.text.tools.prompt import CALL_MARKS, RESULT_MARKS

# Such as <|user|>, <<SYS>> and [/INST], which older vocabularies spell in several tokens.
_TAG = re.compile(r"<\|[^\n<>]+\|>|<+[^\s<>=]+>+|\[[/|]?[A-Za-z]\w+\|?\]")

_ALWAYS_AN_ANSWERS = MARKUP_IN_A_TURN - {"<response>", "</response>"}  # MiniMax puts results in those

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
    chats, turns, answers, literals = [], [*RESULT_MARKS], [], []
    others = [*CALL_MARKS, *tokenizer.roles.values()]
    for template in templates:
        sample = _Sampler(template, tokenizer)
        chats.append(sample([_USER, _ANSWER, _USER]))
        turns += [chats[-1], sample([_USER]), sample([_SYSTEM, _USER]), sample.added_by(_RESULT, [_USER, _CALLING])]
        answers += [sample([_USER], add_generation_prompt=True), sample([_USER, _CALLING])]
        others.append(sample([_USER, _CALLING, _RESULT], tools=_TOOLS))
        literals += template.literals

    written = "\0".join([*turns, *answers, *others, *literals])
    tokens = {name for name in tokenizer.added if name in written and not _is_ordinary_text(name)}
    tokens |= tokenizer.special.keys() | (MARKUP & tokenizer.added.keys())
    # The tags of a tool's definition are left out: <name> and <type> are in any XML that a user pastes.
    names = tokens | _tags_in([*turns, *answers], tokens)
    worded = _worded_turns(chats, names)
    names |= worded

    turn_marks = set(any_of(names).findall("\0".join(turns))) - _ALWAYS_AN_ANSWERS
    # A template may look for tags in a message, as for the </think> up to which it drops an old answer.
    sought = {tag for tag in _tags_in(literals, tokens) if not any(tag in name for name in names)}
    assistants = sought | (names - (tokenizer.special.keys() - MARKUP_IN_A_TURN) - turn_marks)
    # Instructions may show the model how thoughts, calls and results look, as the template's own do.
    instructors = assistants | (set(RESULT_MARKS) - tokenizer.special.keys())
    kept = {"user": sought, "assistant": assistants, "system": instructors, "developer": instructors}
    return Marks(tokenizer, names, kept)


def _tags_in(texts: list[str], tokens: set[str]) -> set[str]:
    between_tokens = any_of(tokens).sub("\n", "\n".join(texts))
    return set(_TAG.findall(between_tokens))


def _worded_turns(chats: list[str], names: set[str]) -> set[str]:
    """What stands between two turns where no token or tag does, such as `ASSISTANT:`."""
    contents, any_mark = any_of([_USER["content"], _ANSWER["content"]]), any_of(names)
    gaps = [gap.strip() for chat in chats for gap in contents.split(chat)[2:-1:2]]
    return {gap for gap in gaps if len(gap) > 1 and not any_mark.search(gap)}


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
