"""Qwen3-Coder and Qwen3.5: `<function=NAME>`, with a `<parameter=KEY>` for each argument."""

from __future__ import annotations

from quantserve.text.tools.tagged_call import TaggedFormat
from quantserve.text.tools.tags import Tags

CALLS = TaggedFormat(
    signs=("<parameter=",),
    opener="<tool_call>",
    before="\n",
    name_opener="<function=",
    name_closer=">",
    tags=Tags(
        key_opener="<parameter=",
        other_key_openers=("<parameter name=",),
        key_closer=">",
        value_closer="</parameter>",
        line_break="\n",
        padding="\n",
    ),
    call_closer="</function>",
    separator="</tool_call>\n<tool_call>\n",
    closer="</tool_call>",
    heads=("<function=", "<function name="),
)
