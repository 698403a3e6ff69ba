"""Shows which parts of a request a chat template has passed over."""

from __future__ import annotations

import re
import secrets
from typing import Any

Json = dict[str, Any]


class Tracers:
    """Random numbers, each of which stands for one field of the request."""

    def __init__(self) -> None:
        self._prefix = f"{secrets.randbelow(10**20):020}"
        self._fields: dict[str, str] = {}

    def add_to_messages(self, messages: list[Json]) -> list[Json]:
        return [self._message(message, f"messages[{index}]") for index, message in enumerate(messages)]

    def add_to_tools(self, tools: list[Json]) -> list[Json]:
        return [self._tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]

    def first_missing_from(self, prompt: str) -> str:
        found = {self._prefix + rest[:8] for rest in prompt.split(self._prefix)[1:]}
        return next((field for tracer, field in self._fields.items() if tracer not in found), "")

    def remove_from(self, text: str) -> str:
        return re.sub(rf"{self._prefix}\d{{8}}", "", text)

    def _new(self, field: str) -> str:
        tracer = f"{self._prefix}{len(self._fields):08}"
        self._fields[tracer] = field
        return tracer

    def _message(self, message: Json, field: str) -> Json:
        traced = {**message, "content": self._content(message["content"], f"{field}.content")}
        if calls := message.get("tool_calls"):
            traced["tool_calls"] = [self._call(call, f"{field}.tool_calls") for call in calls]
        return traced

    def _content(self, content: Any, field: str) -> Any:
        if isinstance(content, str):
            return content + self._new(field) if content.strip() else content
        return [{**part, "text": self._content(part["text"], field)} if "text" in part else part for part in content]

    def _call(self, call: Json, field: str) -> Json:
        function = call["function"]
        arguments = {**function["arguments"], "tracer": self._new(field)}
        return {**call, "function": {**function, "arguments": arguments}}

    def _tool(self, tool: Json, field: str) -> Json:
        function = dict(tool["function"])
        function["description"] = function.get("description", "") + self._new(field)
        parameters = function.get("parameters", {})
        if isinstance(properties := parameters.get("properties"), dict) and properties:
            tracer = {self._new(field): {"type": "string", "description": ""}}
            function["parameters"] = {**parameters, "properties": properties | tracer}
        return {**tool, "function": function}
