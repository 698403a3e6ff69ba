"""Hermes, Qwen2.5 and Qwen3: JSON in `<tool_call>` tags. A model whose template knows no calls is taught these."""

from __future__ import annotations

from quantserve.text.reader import Reader, Step
from quantserve.text.tools import qwen3_coder
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.json_call import JsonFormat

# Qwen2.5-Coder writes these instead.
_OTHER_TAGS = ("function_call", "tool", "tools", "response", "json", "JSON", "xml")


class Hermes(JsonFormat):
    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        return qwen3_coder.CALLS.read(reader, calls)


CALLS = Hermes(
    signs=("<tool_call>",),
    opener="<tool_call>",
    before="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    after="\n",
    closer="</tool_call>",
    wrappers={f"<{tag}>": f"</{tag}>" for tag in _OTHER_TAGS},
    heads=qwen3_coder.CALLS.heads,
)
