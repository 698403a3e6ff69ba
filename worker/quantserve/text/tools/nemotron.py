"""Nemotron Nano 2, a Nemotron-H: a JSON list of calls in `<TOOLCALL>` tags. Nemotron 3 calls as Qwen3-Coder does."""

from __future__ import annotations

from dataclasses import replace

from quantserve.text.tools.format import THINK_TAGS
from quantserve.text.tools.json_call import JsonFormat

CALLS = JsonFormat(
    signs=("<TOOLCALL>",),
    opener="<TOOLCALL>",
    before="[",
    separator=", ",
    after="]",
    closer="</TOOLCALL>",
)

# Nemotron 3 Nano and Super
THOUGHT = replace(THINK_TAGS, signs=("truncate_history_thinking", r"\n</think>\n"), after="\n")

# From Nemotron 3 Ultra on
THOUGHT_ON_ONE_LINE = replace(THINK_TAGS, signs=("truncate_history_thinking", "<think>"), after="")
