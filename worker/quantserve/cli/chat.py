"""`quantserve chat`: a small terminal client for any OpenAI-compatible server."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import httpx
import typer

from quantserve.errors import QuantServeError

Json = dict[str, Any]


class Refused(QuantServeError):
    """The server is there, but did not answer this message."""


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
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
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
                    typer.secho(f"\n{error}", fg="red", err=True)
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
    with client.stream("POST", "/chat/completions", json={**settings, "messages": messages, "stream": True}) as reply:
        for line in _checked(reply).iter_lines():
            if line == "data: [DONE]":
                print()
                return answer
            chunk = json.loads(line.removeprefix("data:")) if line.startswith("data:") else {}
            if "error" in chunk:
                raise Refused(chunk["error"]["message"])
            for delta in (choice["delta"] for choice in chunk.get("choices", ())):
                if delta.get("reasoning"):
                    typer.secho(delta["reasoning"], dim=True, nl=False, err=True)
                print(text := delta.get("content") or "", end="", flush=True)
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
