"""The file in an image's data URL."""

from __future__ import annotations

import re

import pybase64

DATA = "data:"
_PADDING = re.compile(r"[=\s]+")


def file_in(url: str) -> bytes:
    """Empty if the URL is malformed."""
    header, _, payload = url.partition(",")
    try:
        # Unlike the standard library's, this decoder lets other threads run.
        return pybase64.b64decode(_through_padding(payload)) if header.endswith(";base64") else b""
    except ValueError:
        return b""


def _through_padding(text: str) -> str:
    """Padding ends base64. pybase64 would read on out of step, which can turn a JPEG into another picture."""
    start = text.find("=")
    padding = _PADDING.match(text, start) if start >= 0 else None
    return text[: padding.end()] if padding else text
