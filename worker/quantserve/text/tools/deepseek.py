"""DeepSeek-V3 and R1 put a call's JSON in a code fence, and V3.1 right after its name. No template shows the tools."""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.text.reader import Reader, Step
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import THINK_TAGS
from quantserve.text.tools.headed_call import HeadedFormat

_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_FENCE = "```"
# The second is a variable that the templates of R1's distilled models lack. Those have no tokens for these marks.
_SIGNS = (_SEP, "is_first_sp")


@dataclass(frozen=True, kw_only=True, eq=False)
class _DeepSeek(HeadedFormat):
    """Either form is read, whichever the template shows."""

    opener: str = "<｜tool▁calls▁begin｜>"
    before: str = _BEGIN
    after: str = _END
    closer: str = "<｜tool▁calls▁end｜>"
    inner_marks: tuple[str, ...] = (_BEGIN, _SEP, _END)

    def read_head(self, reader: Reader, calls: Calls) -> Step[str | None]:
        start = reader.position
        name = None
        if (yield from reader.accept_words("function", _SEP)):
            name = yield from calls.read_name(reader)
        if name is None:
            reader.position = start
            name = yield from calls.read_name(reader)
            if name is None or not (yield from reader.accept_words(_SEP)):
                return None
        if (yield from reader.accept_words(_FENCE)):
            yield from reader.accept("json")
        return name


FENCED_CALLS = _DeepSeek(
    signs=(*_SIGNS, f"{_FENCE}json"),
    before_name=f"function{_SEP}",
    after_name=f"\n{_FENCE}json\n",
    after_arguments=f"\n{_FENCE}",
    separator=f"{_END}\n{_BEGIN}",
    wrappers={_BEGIN: _END},
)
CALLS = _DeepSeek(signs=_SIGNS, after_name=_SEP, separator=_END + _BEGIN, wrappers={_BEGIN: _END})

# R1-0528 opens its thought itself, so its template has only the closing tag.
R1_THOUGHT = replace(THINK_TAGS, signs=("</think>", _SEP, f"{_FENCE}json"))
THOUGHT = replace(THINK_TAGS, signs=("</think>", _SEP), after="")
