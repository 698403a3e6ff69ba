"""Fields that we lack, or lack on some route, but that clients send with a value that asks for nothing."""

from __future__ import annotations

from typing import Any

_NEUTRAL = {
    **dict.fromkeys(("best_of", "length_penalty", "repeat_penalty", "typical_p", "n"), 1),
    **dict.fromkeys(("min_tokens", "priority", "top_a", "top_logprobs", "routed_experts_prompt_start"), 0),
    **dict.fromkeys(("echo", "logprobs", "continue_final_message", "include_stop_str_in_output"), False),
    **dict.fromkeys(("early_stopping", "use_beam_search", "watermarking", "disable_additional_properties"), False),
    **dict.fromkeys(("return_token_strs", "return_tokens_as_token_ids", "return_token_offsets"), False),
    **dict.fromkeys(("return_prompt_text", "return_weight_versions", "enable_response_messages"), False),
    **dict.fromkeys(("prefix", "partial", "is_error", "defer_loading", "strict", "background", "async"), False),
    **dict.fromkeys(("include_reasoning", "skip_special_tokens", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("function_call", "tool_choice"), "none"),
    "modalities": ["text"],
    "verbosity": "medium",
    "context": "auto",
    "mode": "standard",
    "allowed_callers": ["direct"],
    "caller": {"type": "direct"},
    "citations": {"enabled": False},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
_EMPTY: tuple[Any, ...] = (None, "", [], {})
# Here even `{}` asks for something: any JSON, or a feature with its default settings.
_NEVER_EMPTY = ("guided_json", "web_search_options")


def asks_for_nothing(name: str, value: Any) -> bool:
    if name in _NEVER_EMPTY:
        return value is None
    return value in _EMPTY or value == _NEUTRAL.get(name)
