"""Show text that someone else wrote, so that it can neither drive a terminal nor forge a line of a log."""

from __future__ import annotations

import logging
import re

# C0, DEL and C1, except tabs, newlines and the carriage return of a CRLF.
# Lone surrogates count too: Python may write one as a raw byte, which can be a C1 control.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")
_LINE_BREAKS = re.compile(r"[\r\n\u2028\u2029]")


def escape_controls(text: str) -> str:
    r"""Spell control characters as Python does: ESC becomes `\x1b`. Newlines and tabs stay."""
    return _CONTROLS.sub(_spell, text)


def escape_line(text: str) -> str:
    """The same for what must stay on one line: newlines are spelt too."""
    return _LINE_BREAKS.sub(_spell, escape_controls(text))


def escape_entry(text: str) -> str:
    """The same for a log entry of several lines: all but the first are indented, so none passes for a new entry."""
    return "\n  ".join(escape_line(line) for line in text.split("\n"))


class EscapingFormatter(logging.Formatter):
    """Writes a message on one line, and its traceback indented below."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_line(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return escape_entry(super().format(record))


def _spell(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
