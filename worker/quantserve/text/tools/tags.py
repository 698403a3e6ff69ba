"""The tags that stand around each argument, in the formats that write no JSON object."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tags:
    key_opener: str
    other_key_openers: tuple[str, ...] = ()  # that models slip into
    key_closer: str
    value_opener: str = ""  # where that is a tag of its own
    value_closer: str
    line_break: str  # after a closing tag
    padding: str = ""  # on both sides of a value

    @property
    def after_key(self) -> str:
        if self.value_opener:
            return self.key_closer + self.line_break + self.value_opener + self.padding
        return self.key_closer + self.padding

    @property
    def after_value(self) -> str:
        return self.padding + self.value_closer + self.line_break


def words_of(tag: str) -> list[str]:
    """Models put spaces inside a tag, and leave its quotes out."""
    return re.findall(r"\w+|[^\s\"]", tag)
