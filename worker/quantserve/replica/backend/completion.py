"""A request, once everything about it has been decided."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from quantserve.engine.token_rules import TokenRules
from quantserve.errors import InvalidRequest
from quantserve.sampling import Sampling
from quantserve.text.grammar_cache import Grammar
from quantserve.text.parser import Thinking
from quantserve.text.tools.format import THINK_TAGS, ThoughtFormat, ToolFormat, Tools
from quantserve.text.tools.search import Enforced

_groups = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Completion:
    id: str = ""
    n: int = 1
    group: int = field(default_factory=_groups.__next__, compare=False)  # its choices share this allowance
    adapter: str | None = None
    priority: int = 0
    tenant: bytes = b""
    tenant_priority: int = 0
    cache_salt: bytes = b""
    resume_state: bytes = b""  # with it, another replica decides everything the same way

    prompt_ids: list[int]
    image_spans: Sequence[range] = ()  # each image's tokens in `prompt_ids`
    pixel_bytes: int = 0  # what the images will take once they are decoded
    sampling: Sampling  # of the first choice
    grammar: Grammar | None = None
    rules: TokenRules | None = None

    # How the tokens become text.
    is_chat: bool = False
    opens_turn: bool = False  # the text stands alone, instead of continuing the prompt
    echo: str | None = None  # the prompt's text, if each choice begins with it
    stop: Sequence[str] = ()
    min_tokens: int = 0  # no stop string counts in these
    keeps_stop: bool = False  # the text ends with the stop string or token
    keeps_special_tokens: bool = False
    thinking: Thinking = Thinking.NO
    thought_format: ThoughtFormat = THINK_TAGS
    tool_format: ToolFormat | None = None  # of a chat
    tools: Tools = field(default_factory=dict)  # those that may be called
    earlier_call_ids: Sequence[str] = ()  # the conversation's, from which some families count on
    one_call: bool = False
    enforced: Enforced | None = None  # by the grammar


def check_token_ids(tokens: Collection[int], vocab_size: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            message = f"Token id {token} in {param} is outside the vocabulary. Use ids from 0 to {vocab_size - 1}."
            raise InvalidRequest(message, param)
