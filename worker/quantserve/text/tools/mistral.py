"""Mistral and Mixtral: `[TOOL_CALLS]` and a JSON list, or from tokenizer v11 on `[TOOL_CALLS]NAME[ARGS]{...}`."""

from __future__ import annotations

import hashlib
import re
from collections import deque
from dataclasses import dataclass

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import spell
from quantserve.text.schema.keywords import Schema
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Arguments, Message, ThoughtFormat
from quantserve.text.tools.json_call import JsonFormat, json_arguments
from quantserve.text.tools.loose_json import LooseJson

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
SIGN_OF_A_CALLER = "[SYSTEM_PROMPT]"  # Mistral Small 3 and 3.1 were trained to call, but their templates show no calls
_VALID_ID = re.compile(r"[A-Za-z0-9]{9}")
_WRITTEN_ID = re.compile(r"[\w-]*")


@dataclass(frozen=True, kw_only=True, eq=False)
class _Mistral(JsonFormat):
    """Either form is read, whichever the template shows."""

    opener: str = _CALLS
    inner_marks: tuple[str, ...] = (_ID, _ARGS)

    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        name = yield from calls.read_name(reader)
        if name is None:
            return False
        if (yield from reader.accept_words(_ID)):
            yield from reader.take(_WRITTEN_ID)
        has_mark = yield from reader.accept_words(_ARGS)
        if (yield from reader.look_ahead(reader.accept_words("{"))):
            calls.begin_call(name)
            yield from LooseJson(reader, calls.add_arguments, self.boundaries).read()
            return True
        if not has_mark:
            return False
        calls.begin_call(name)
        is_last = (yield from reader.is_over()) and not reader.is_cut
        if is_last or (yield from reader.look_ahead(reader.accept_words(_CALLS))):
            calls.add_arguments("{}")
        return True

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """The templates refuse a call or a result whose id is not nine letters and digits."""
        prepared = []
        unanswered: deque[str] = deque()
        for index, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                ids = [_valid_id(call.get("id") or f"{index}.{number}") for number, call in enumerate(calls)]
                message = {**message, "tool_calls": [{**call, "id": id} for call, id in zip(calls, ids, strict=True)]}
                unanswered = deque(ids)
            elif message["role"] == "tool":
                by_place = unanswered.popleft() if unanswered else str(index)
                message = {**message, "tool_call_id": _valid_id(message.get("tool_call_id") or by_place)}
            prepared.append(message)
        return prepared


class _Listed(_Mistral):
    def after_opener(self, rules: Rules, call: str, most: int | None) -> str:
        space = rules.choice([], [literal(" ")])  # SentencePiece's models write one, and Tekken's none
        return rules.choice([space, super().after_opener(rules, call, most)])


class _Named(_Mistral):
    def write(self, name: str, arguments: Arguments) -> str:
        return name + _ARGS + spell(arguments)

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        return rules.choice([literal(name + _ARGS), json_arguments(rules, parameters)])


def _valid_id(id: str) -> str:
    """The same in every request, so that the prefix cache holds."""
    return id if _VALID_ID.fullmatch(id) else hashlib.sha256(id.encode()).hexdigest()[:9]


LISTED_CALLS = _Listed(signs=(_CALLS,), before="[", separator=", ", after="]")
NAMED_CALLS = _Named(signs=(_CALLS, _ARGS), separator=_CALLS)
THOUGHT = ThoughtFormat(signs=("[THINK]",), openers=("[THINK]",), closers=("[/THINK]",))
