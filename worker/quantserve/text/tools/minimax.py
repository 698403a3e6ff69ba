"""MiniMax-M2: one pair of marks around an `<invoke name="NAME">` for each call."""

from __future__ import annotations

from dataclasses import replace

from quantserve.text.tools.format import THINK_TAGS
from quantserve.text.tools.tagged_call import TaggedFormat
from quantserve.text.tools.tags import Tags

CALLS = TaggedFormat(
    signs=("<minimax:tool_call>",),
    opener="<minimax:tool_call>",
    before="\n",
    name_opener='<invoke name="',
    name_closer='">',
    tags=Tags(
        key_opener='<parameter name="',
        other_key_openers=("<parameter=",),
        key_closer='">',
        value_closer="</parameter>",
        line_break="\n",
    ),
    call_closer="</invoke>",
    separator="",
    closer="</minimax:tool_call>",
    heads=("<invoke name=",),
)

# It needs its thoughts back between calls, and a client that knows no `reasoning` sends only `content` back.
THOUGHT_IN_CONTENT = replace(THINK_TAGS, stays_in_content=True)
