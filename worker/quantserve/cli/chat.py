"""`quantserve chat`: a small terminal client for any OpenAI-compatible server."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import httpx
import typer

from quantserve.api.keys import checked_key
from quantserve.errors import QuantServeError
from quantserve.escaping import escape_controls

Json = dict[str, Any]


class Refused(QuantServeError):
    """The server is there, but did not answer this message."""


class _Printer:
    """Prints a text that comes in pieces, with its control characters escaped."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._held = ""

    def add(self, piece: str) -> None:
        text = self._held + piece
        self._held = "\r" if text.endswith("\r") else ""  # the next piece tells whether it begins a CRLF
        self._show(text.removesuffix("\r"))

    def close(self) -> None:
        self._show(self._held)
        self._held = ""

    def _show(self, text: str) -> None:
        if text:
            self._write(escape_controls(text))


def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this one thing and exit.")] = None,
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000/v1",
    model: Annotated[str | None, typer.Option("--model", "--model-name", help="Default: the server's first.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="QUANTSERVE_API_KEY", help="The server's key.")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
) -> None:
    """Talk to a running server. Ctrl-C stops an answer, and Ctrl-D leaves."""
    base = ("" if "://" in url else "http://") + url.rstrip("/").removesuffix("/v1") + "/v1"
    headers = {}
    if api_key:  # checked here, since httpx's error for a bad header would print the key
        headers["authorization"] = "Bearer " + checked_key(api_key, "--api-key or QUANTSERVE_API_KEY")
    history = [{"role": "system", "content": system_prompt}] if system_prompt else []
    is_interactive = message is None and sys.stdin.isatty()
    try:
        with httpx.Client(base_url=base, headers=headers, timeout=httpx.Timeout(600, connect=5)) as client:
            settings = {"model": model or _first_model(client), "temperature": temperature, "max_tokens": max_tokens}
            for question in [message] if message is not None else _questions(is_interactive):
                asked = [*history, {"role": "user", "content": question}]
                try:
                    history = [*asked, {"role": "assistant", "content": _answer(client, settings, asked)}]
                except (Refused, KeyboardInterrupt) as error:
                    if not is_interactive:
                        raise
                    typer.secho(escape_controls(f"\n{error}"), fg="red", err=True)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        remedy = "Start a server with `quantserve serve MODEL`, or name one with --url."
        raise QuantServeError(f"No answer from {base} ({error}). {remedy}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise QuantServeError(f"{base} does not speak OpenAI's API ({error!r:.100}). Check --url.") from None


def _questions(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
    with contextlib.suppress(EOFError):
        while True:
            if question := input("> " if is_interactive else "").strip():
                yield question


def _first_model(client: httpx.Client) -> str:
    if not (models := _checked(client.get("/models")).json()["data"]):
        raise Refused("The server has no models yet.")
    return models[0]["id"]


def _answer(client: httpx.Client, settings: Json, messages: list[Json]) -> str:
    """Print the answer as it comes, with its reasoning on stderr."""
    answer = ""
    reasoning = _Printer(partial(typer.secho, dim=True, nl=False, err=True))
    content = _Printer(partial(print, end="", flush=True))
    with client.stream("POST", "/chat/completions", json={**settings, "messages": messages, "stream": True}) as reply:
        for line in _checked(reply).iter_lines():
            if line == "data: [DONE]":
                reasoning.close()
                content.close()
                print()
                return answer
            chunk = json.loads(line.removeprefix("data:")) if line.startswith("data:") else {}
            if "error" in chunk:
                raise Refused(chunk["error"]["message"])
            for delta in (choice["delta"] for choice in chunk.get("choices", ())):
                reasoning.add(delta.get("reasoning") or "")
                text = delta.get("content") or ""
                content.add(text)
                answer += text
    raise Refused("The answer broke off.")


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code}."
    raise Refused("The server needs a valid key: give one with --api-key." if response.status_code == 401 else message)
