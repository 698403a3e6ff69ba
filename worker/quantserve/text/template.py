"""Messages to token ids, by the model's chat template."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from quantserve.errors import CheckpointError, InvalidRequest, OptionError
from quantserve.text import meta
from quantserve.text.files import read_settings
from quantserve.text.sandbox import SandboxedTemplate
from quantserve.text.tokenizer import Tokenizer

Json = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, tool_source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._plain = SandboxedTemplate(source)
        self._with_tools = SandboxedTemplate(tool_source) if tool_source else self._plain
        self.source = source + (tool_source or "")  # for telling which formats it writes
        self._knows_developer = bool(re.search("['\"]developer['\"]", source))
        names = sorted(tokenizer.special, key=len, reverse=True)
        self._special = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")
        # Special-token text in a request is swapped for this unguessable number and the id, until it is encoded.
        self._nonce = str(10**30 + secrets.randbelow(10**30))
        self._disguised = re.compile(rf"{self._nonce}(\d{{8}})")

    def encode(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool = True,
        variables: Json | None = None,
        max_tokens: int | None = None,
    ) -> list[int]:
        """Only the template can write a special token: its name in any argument is encoded as ordinary text."""
        if not self._knows_developer:
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        ours = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        if taken := sorted((variables or {}).keys() & {*ours, *self._tokenizer.roles}):
            raise InvalidRequest(f"chat_template_kwargs may not set {taken[0]}.", "chat_template_kwargs")
        template = self._with_tools if tools else self._plain
        try:
            text = template.render(self._disguise({**(variables or {}), **ours}) | self._tokenizer.roles)
        except Exception as error:  # a template can fail in any way that Python can
            raise InvalidRequest(f"The chat template refused these messages: {error}", "messages") from None
        check_length(self._tokenizer, self._reveal(text), max_tokens, "messages")
        if self._nonce not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        ids = []
        for index, piece in enumerate(self._special.split(text)):
            is_special = index % 2
            ids += (
                [self._tokenizer.special[piece]]
                if is_special
                else self._tokenizer.encode_literally(self._reveal(piece))
            )
        return ids

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda name: f"{self._nonce}{self._tokenizer.special[name[0]]:08}", value)
        if isinstance(value, Mapping):
            return {self._disguise(key): self._disguise(item) for key, item in value.items()}
        return [self._disguise(item) for item in value] if isinstance(value, list | tuple) else value

    def _reveal(self, text: str) -> str:
        return self._disguised.sub(lambda token: self._tokenizer.token_bytes(int(token[1])).decode().strip(), text)


def check_length(tokenizer: Tokenizer, text: str, max_tokens: int | None, param: str) -> None:
    if max_tokens is not None and tokenizer.surely_exceeds(text, max_tokens):
        message = f"The prompt has more than the maximum context length of {max_tokens} tokens. Shorten it."
        raise InvalidRequest(message, param, "context_length_exceeded")


def load_chat_template(folder: Path, tokenizer: Tokenizer | None, override: str | None = None) -> ChatTemplate | None:
    if tokenizer is None:
        return None
    sources = {"default": _read_override(override)} if override else find_templates(folder)
    if "default" not in sources:
        return None
    try:
        return ChatTemplate(tokenizer, sources["default"], sources.get("tool_use"))
    except jinja2.TemplateSyntaxError as error:
        message = f"The chat template is not valid Jinja (line {error.lineno}: {error.message})."
        if override:
            raise OptionError(f"--chat-template: {message}") from None
        raise _unusable(message) from None


def find_templates(folder: Path) -> dict[str, str]:
    """A model's templates by name, from the newest of the places where transformers has kept them."""
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if (folder / files["default"]).is_file():
        return {name: _read_template(folder / file) for name, file in files.items() if (folder / file).is_file()}
    for file in ("chat_template.json", "tokenizer_config.json"):
        if found := read_settings(folder / file).get("chat_template"):
            named = found if isinstance(found, list) else [{"name": "default", "template": found}]
            if all(map(_is_named_template, named)):
                return {each["name"]: each["template"] for each in named}
            raise _unusable(f"chat_template in {folder / file} is neither text nor a list of named templates.")
    return {"default": meta.CHAT_TEMPLATE} if meta.is_meta_tokenizer(folder) else {}


def _is_named_template(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")  # a BOM would otherwise begin every prompt
    except (OSError, ValueError) as error:
        raise _unusable(f"{path} cannot be read ({error}).") from None


def _unusable(cause: str) -> CheckpointError:
    return CheckpointError.of("invalid_chat_template", f"{cause} Give another with --chat-template.")


def _read_override(override: str) -> str:
    if os.path.isfile(override):
        return _read_template(Path(override))
    if "{{" not in override and "{%" not in override:
        raise OptionError(f"--chat-template {override!r} is neither a file nor a Jinja template.")
    return override
