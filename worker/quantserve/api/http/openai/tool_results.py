"""Agents pass a tool's output on as it came: any JSON value, or the content blocks of MCP or of another API."""

from __future__ import annotations

import json
from typing import Any

_TEXT_TYPES = ("input_text", "output_text")
# As text these would be pages of base64. They stay parts, so that they are shown or refused.
_PART_TYPES = (
    *("text", "refusal", "image_url", "image", "input_image", "audio", "input_audio", "audio_url"),
    *("video", "video_url", "file", "input_file", "document"),
)


def with_plain_result(message: Any) -> Any:
    """A tool's message, with its content as a text or as OpenAI's parts."""
    if not isinstance(message, dict) or message.get("role") != "tool":
        return message
    plain = {**message, "content": _content(message.get("content"))}
    if message.get("is_error") is True:  # templates have no other way to say so
        del plain["is_error"]
        content = plain["content"] or []
        plain["content"] = [_text("Error:"), *([_text(content)] if isinstance(content, str) else content)]
    return plain


def _content(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    items = value if isinstance(value, list) else [value]
    if any(_type_of(item) in (*_TEXT_TYPES, *_PART_TYPES) and _is_block(item) for item in items):
        return list(map(_part, items))
    return json.dumps(value, ensure_ascii=False)


def _part(item: Any) -> Any:
    kind = _type_of(item)
    if kind in _TEXT_TYPES:
        return item | {"type": "text"}
    if kind == "image" and isinstance(item.get("data"), str):  # MCP's
        return {"type": "image_url", "image_url": f"data:;base64,{item['data']}"}
    return item if kind in _PART_TYPES else _text(item)


def _type_of(item: Any) -> Any:
    return item.get("type") if isinstance(item, dict) else None


def _is_block(item: dict[str, Any]) -> bool:
    """A directory's listing has entries of the type "file" too."""
    return not item.keys().isdisjoint([item["type"], "text", "data", "source", "base64", "image_url", "file_data"])


def _text(value: Any) -> dict[str, str]:
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}
