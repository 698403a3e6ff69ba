"""Granite 3: a JSON list of calls after `<|tool_call|>`. Its templates show tools and results, but no calls."""

from __future__ import annotations

from dataclasses import replace

from quantserve.text.tools.format import THINK_TAGS, ThoughtFormat
from quantserve.text.tools.json_call import JsonFormat

CALLS = JsonFormat(
    signs=("<|tool_call|>",),
    opener="<|tool_call|>",
    other_openers=("<tool_call>",),  # what Granite 3.1 writes, whatever its template says
    before="[",
    separator=", ",
    after="]",
    wrappers={"<tool_call>": "</tool_call>"},
)

# Granite 3.2
WORDED_THOUGHT = ThoughtFormat(
    signs=("Here is my thought process:",),
    openers=("Here is my thought process:", "Here's my thought process:"),
    closers=("Here is my response:", "Here's my response:"),
    after="\n",
    is_prose=True,
)

# Granite 3.3
TAGGED_THOUGHT = replace(
    THINK_TAGS,
    signs=("<|start_of_role|>", "<think>", "<response>"),
    after="",
    answer_opener="<response>",
    answer_closer="</response>",
)
