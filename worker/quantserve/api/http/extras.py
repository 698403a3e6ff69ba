"""Fields that the schema does not declare. At any depth, one that may carry content is refused rather than dropped."""

from __future__ import annotations

from typing import Any

from quantserve.api.http import schema
from quantserve.errors import InvalidRequest

_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
# These carry no content, by the object that they stand in. docs/api.md lists them.
IGNORED: dict[type[schema.Object], tuple[str, ...]] = {
    schema.Body: (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),
    ),
    # Clients send back the messages that they got, with what their library added.
    schema.Message: (
        *("id", "index", "type", "status", "timestamp", "metadata"),
        *("parsed", "annotations", "provider_specific_fields", *_CACHE_HINTS),
    ),
    schema.ContentPart: ("id", "index", "uuid", "annotations", *_CACHE_HINTS),
    schema.ImageUrl: ("detail",),
    schema.ToolCall: ("index", "provider_specific_fields", *_CACHE_HINTS),
    schema.FunctionCall: ("parsed_arguments",),
    schema.Tool: _CACHE_HINTS,
    schema.ResponseFormat: ("strict",),
    schema.JsonSchema: ("name", "title", "description", "strict"),
    schema.StreamOptions: ("include_obfuscation", "continuous_usage_stats"),
}
# We lack these, or lack them on some route, but clients send them with the value that asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(("best_of", "length_penalty", "repeat_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_tokens", "priority", "top_a", "top_logprobs"), 0),
    **dict.fromkeys(("echo", "continue_final_message", "include_stop_str_in_output"), False),
    **dict.fromkeys(("early_stopping", "use_beam_search", "return_token_strs", "return_tokens_as_token_ids"), False),
    **dict.fromkeys(("prefix", "partial", "is_error", "defer_loading", "strict"), False),
    **dict.fromkeys(("include_reasoning", "skip_special_tokens", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("function_call", "tool_choice"), "none"),
    "modalities": ["text"],
    "verbosity": "medium",
}
_EMPTY: tuple[Any, ...] = (None, "", [], {})
# Here even `{}` asks for something: any JSON, or a feature with its default settings.
_NEVER_EMPTY = ("guided_json", "web_search_options")
SCHEMA_EXAMPLE = '{"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}'


def refuse_extras(value: schema.Object, path: str = "") -> None:
    for name, extra in (value.model_extra or {}).items():
        if not _asks_for_nothing(value, name, extra):
            raise _refusal(value, path + name)
    for name, child in vars(value).items():
        if isinstance(child, schema.Object):
            refuse_extras(child, f"{path}{name}.")
        elif isinstance(child, list) and child and isinstance(child[0], schema.Object):
            for index, item in enumerate(child):
                refuse_extras(item, f"{path}{name}[{index}].")


def _asks_for_nothing(owner: schema.Object, name: str, value: Any) -> bool:
    if any(name in names for kind, names in IGNORED.items() if isinstance(owner, kind)):
        return True
    if name in _NEVER_EMPTY:
        return value is None
    return value in _EMPTY or value == _NEUTRAL.get(name)


def _refusal(owner: schema.Object, field: str) -> InvalidRequest:
    if isinstance(owner, schema.ResponseFormat | schema.JsonSchema):
        message = f"The parameter {field} is not supported. To give a schema, response_format must be {SCHEMA_EXAMPLE}."
        return InvalidRequest(message, "response_format", "unsupported_parameter")
    return InvalidRequest(f"The parameter {field} is not supported. Leave it out.", field, "unsupported_parameter")
