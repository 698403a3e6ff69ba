"""GLM: a tool's name, then an `<arg_key>` and an `<arg_value>` for each argument."""

from __future__ import annotations

from dataclasses import replace

from quantserve.text.tools.format import THINK_TAGS
from quantserve.text.tools.tagged_call import TaggedFormat
from quantserve.text.tools.tags import Tags


def _calls(sign: str, line_break: str) -> TaggedFormat:
    return TaggedFormat(
        signs=(sign,),
        opener="<tool_call>",
        tags=Tags(
            key_opener="<arg_key>",
            key_closer="</arg_key>",
            value_opener="<arg_value>",
            value_closer="</arg_value>",
            line_break=line_break,
        ),
        separator=f"</tool_call>{line_break}<tool_call>",
        closer="</tool_call>",
        inner_marks=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end_marks=("<|observation|>",),
    )


# GLM-4.5 and 4.6
CALLS = _calls("<arg_key>", "\n")
THOUGHT = replace(THINK_TAGS, signs=("<think>", *CALLS.signs), before="\n", after="\n")

# From GLM-4.7 on
CALLS_ON_ONE_LINE = _calls("</arg_key><arg_value>", "")
THOUGHT_ON_ONE_LINE = replace(THINK_TAGS, signs=("<think>", *CALLS_ON_ONE_LINE.signs), after="")
