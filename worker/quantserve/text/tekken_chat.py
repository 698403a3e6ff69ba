"""The chat formats of Mistral's tokenizer versions, for repositories that leave them to the mistral-common library.

What differs between versions is a macro that is put in as text, since the parsers tell a template's formats from the
marks in its source.
"""

from __future__ import annotations

from pathlib import Path

from quantserve.text import tekken
from quantserve.text.files import read_settings

_TEXT = r"""
{%- macro text(content) %}
    {{- content if content is string else content | map(attribute='text') | join('\n\n') }}
{%- endmacro %}"""

_TURNS = r"""
{%- set user_turns = messages | selectattr('role', 'eq', 'user') | list | length %}
{%- set seen = namespace(user_turns=0) %}
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- '[SYSTEM_PROMPT]' + text(message.content) + '[/SYSTEM_PROMPT]' }}
    {%- elif message.role == 'user' %}
        {%- if not loop.first and loop.previtem.role == 'user' %}
            {{- raise_exception('Two user messages in a row must be joined.') }}
        {%- endif %}
        {%- set seen.user_turns = seen.user_turns + 1 %}
        {%- if tools and seen.user_turns == (1 if tools_come_first else user_turns) %}
            {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {{- '[INST]' + text(message.content) + '[/INST]' }}
    {%- elif message.role == 'assistant' %}
        {{- thought(message) + text(message.content).rstrip(' ') }}
        {{- calls(message.tool_calls) if message.tool_calls }}
        {{- eos_token }}
    {%- elif message.role == 'tool' %}
        {{- '[TOOL_RESULTS]' + result(message) + '[/TOOL_RESULTS]' }}
    {%- endif %}
{%- endfor %}"""

_TOOLS_FIRST = "{%- set tools_come_first = true %}"
_TOOLS_LAST = "{%- set tools_come_first = false %}"

_LISTED_CALLS = """
{%- macro calls(all) %}
    {{- '[TOOL_CALLS][' }}
    {%- for call in all %}
        {{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}
        {{- ', ' if not loop.last }}
    {%- endfor %}
    {{- ']' }}
{%- endmacro %}"""
_NAMED_CALLS_WITH_IDS = """
{%- macro calls(all) %}
    {%- for call in all %}
        {{- '[TOOL_CALLS]' + call.function.name + '[CALL_ID]' + call.id + '[ARGS]' + call.function.arguments | tojson }}
    {%- endfor %}
{%- endmacro %}"""
_NAMED_CALLS = _NAMED_CALLS_WITH_IDS.replace(" + '[CALL_ID]' + call.id", "")

_RESULT_WITH_ID = """
{%- macro result(message) %}{{ message.tool_call_id + '[TOOL_CONTENT]' + text(message.content) }}{% endmacro %}"""
_RESULT = """
{%- macro result(message) %}{{ text(message.content) }}{% endmacro %}"""

_THOUGHT = """
{%- macro thought(message) %}
    {{- '[THINK]' + message.reasoning_content + '[/THINK]' if message.reasoning_content }}
{%- endmacro %}"""
_NO_THOUGHT = "{%- macro thought(message) %}{% endmacro %}"

_VERSIONS = {
    "v7": (_TOOLS_LAST, _LISTED_CALLS, _RESULT_WITH_ID),
    "v11": (_TOOLS_LAST, _NAMED_CALLS_WITH_IDS, _RESULT_WITH_ID),
    "v13": (_TOOLS_FIRST, _NAMED_CALLS, _RESULT),
}


def tekken_template(folder: Path) -> str | None:
    """None for other versions, whose repositories come with a template."""
    if not tekken.is_tekken_tokenizer(folder):
        return None
    saved = read_settings(folder / tekken.FILE)
    pieces = _VERSIONS.get(str(saved["config"].get("version")))
    if pieces is None:
        return None
    can_think = any(entry["token_str"] == "[THINK]" for entry in saved.get("special_tokens") or ())
    return "".join([_TEXT, *pieces, _THOUGHT if can_think else _NO_THOUGHT, _TURNS])
