"""Templates differ in the shape that they expect of a message. Rendering samples shows which one each takes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quantserve.text.hidden_schemas import find_hidden_keywords, with_schema_shown
from quantserve.text.sandbox import SandboxedTemplate

Json = dict[str, Any]

_THINKING_PART = "part"
_THOUGHT_PLACES = ("reasoning_content", "reasoning", "thinking", _THINKING_PART)  # the others are a message's keys

_THOUGHT = "a_thought"
_ARGUMENTS = {"city": "Rome"}
_ID = "call00001"  # Mistral's templates want nine letters and digits
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": _ARGUMENTS}}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
_UNDESCRIBED = {"name": "f", "parameters": _PARAMETERS}
_USER = {"role": "user", "content": "a_user"}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "a_tool", "tool_call_id": _ID}
_SAMPLES: dict[str, list[Json]] = {  # in each, that role says "a_" and its name
    "system": [{"role": "system", "content": "a_system"}, _USER],
    "assistant": [_USER, {"role": "assistant", "content": "a_assistant"}, _USER],
    "tool": [_USER, _CALLING, _RESULT],
}


@dataclass(frozen=True, kw_only=True)
class Expectations:
    """The defaults are those of transformers."""

    roles_with_parts: frozenset[str] = frozenset()  # whose content must be a list, even of one text
    arguments_as_text: bool = False
    thought_place: str = _THOUGHT_PLACES[0]
    needs_descriptions: bool = False
    hidden_keywords: frozenset[str] = frozenset()  # of JSON Schema

    def shape(self, variables: Mapping[str, Any]) -> Json:
        shaped = {**variables, "messages": list(map(self._message, variables["messages"]))}
        if variables.get("tools"):
            shaped["tools"] = list(map(self._tool, variables["tools"]))
        return shaped

    def _tool(self, tool: Json) -> Json:
        function = tool["function"]
        if self.needs_descriptions:
            function = {"description": "", **function}
        if self.hidden_keywords:
            function = with_schema_shown(function, self.hidden_keywords)
        return {**tool, "function": function}

    def _message(self, message: Json) -> Json:
        shaped = dict(message)
        if message["role"] in self.roles_with_parts:
            shaped["content"] = _as_parts(message["content"])
        if self.arguments_as_text and message.get("tool_calls"):
            shaped["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        if thought := shaped.pop("reasoning_content", None):
            if self.thought_place == _THINKING_PART:
                shaped["content"] = [{"type": "thinking", "thinking": thought}, *_as_parts(message["content"])]
            else:
                shaped[self.thought_place] = thought
        return shaped


class ShapingTemplate(SandboxedTemplate):
    """Takes messages as transformers has them, and renders them in the shape that the template expects."""

    def __init__(self, source: str, roles: Mapping[str, str]) -> None:
        """`roles` are the tokenizer's, such as bos_token."""
        super().__init__(source)
        self._roles = roles
        self._expectations = self._find_expectations()

    def render(self, variables: Mapping[str, Any]) -> str:
        return super().render(self._expectations.shape(variables))

    def takes(self, **variables: Any) -> bool:
        """Whether it renders a question under these settings."""
        return bool(self._sample(self._expectations, [_USER], **variables))

    def _find_expectations(self) -> Expectations:
        found = Expectations()
        if not self._shows("a_user", found, [_USER]):
            found = Expectations(roles_with_parts=frozenset({"user"}))
            if not self._shows("a_user", found, [_USER]):
                return Expectations()
        as_text = replace(found, arguments_as_text=True)
        calling = self._sample(found, _SAMPLES["tool"])
        if (not calling or repr(_ARGUMENTS) in calling) and self._shows(
            json.dumps(_ARGUMENTS), as_text, _SAMPLES["tool"]
        ):
            found = as_text
        for role, messages in _SAMPLES.items():
            with_parts = replace(found, roles_with_parts=found.roles_with_parts | {role})
            if not self._shows(f"a_{role}", found, messages) and self._shows(f"a_{role}", with_parts, messages):
                found = with_parts
        thinking: list[Json] = [_USER, {**_CALLING, "reasoning_content": _THOUGHT}, _RESULT]
        placed = (replace(found, thought_place=place) for place in _THOUGHT_PLACES)
        found = next((each for each in placed if self._shows(_THOUGHT, each, thinking)), found)
        undescribed = self._sample(found, [_USER], tools=[{"type": "function", "function": _UNDESCRIBED}])
        hidden = find_hidden_keywords(partial(self._sample_tool, found))
        return replace(found, needs_descriptions=not undescribed, hidden_keywords=hidden)

    def _sample_tool(self, expectations: Expectations, parameters: Json) -> str:
        """Empty if the template shows no tools."""
        function = {"name": "f", "description": "a_description", "parameters": parameters}
        rendered = self._sample(expectations, [_USER], tools=[{"type": "function", "function": function}])
        return rendered if "a_description" in rendered else ""

    def _shows(self, text: str, expectations: Expectations, messages: list[Json]) -> bool:
        """As text, and not in a part that is printed whole."""
        rendered = self._sample(expectations, messages)
        printed = (f"': '{text}'", f'"text": "{text}"', f'"thinking": "{text}"')
        return text in rendered and not any(each in rendered for each in printed)

    def _sample(self, expectations: Expectations, messages: list[Json], **variables: Any) -> str:
        tools = [{"type": "function", "function": {**_UNDESCRIBED, "description": "A tool"}}]
        defaults = {"messages": messages, "tools": tools, "add_generation_prompt": True, **self._roles}
        try:
            return super().render(expectations.shape(defaults | variables))
        except Exception:  # it has no place for this sample
            return ""


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_arguments_as_text(call: Json) -> Json:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
