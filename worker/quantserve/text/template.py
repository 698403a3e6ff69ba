"""Messages to token ids, by the model's chat template."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from quantserve.errors import CheckpointError, InvalidRequest, OptionError
from quantserve.text import kimi_tools, meta
from quantserve.text.conversation import Conversation, fit
from quantserve.text.expectations import ShapingTemplate
from quantserve.text.files import read_settings
from quantserve.text.mark_search import find_marks
from quantserve.text.tekken_chat import tekken_template
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools import choose_format, choose_thought_format

Json = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, tool_source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._plain = ShapingTemplate(source, tokenizer.roles)
        self._with_tools = ShapingTemplate(tool_source, tokenizer.roles) if tool_source else self._plain
        self.source = source + (tool_source or "")  # for telling which formats it writes
        self._knows_developer = bool(re.search("['\"]developer['\"]", source))
        self._marks = find_marks(tokenizer, {self._plain, self._with_tools})

    def encode(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] = (),
        tool_call_parser: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Json | None = None,
        max_tokens: int | None = None,
        expand: tuple[str, str] | None = None,  # one of the template's marks, and the text that replaces it
    ) -> list[int]:
        """Every text reaches the prompt, or this raises. A mark that a user or a tool typed is encoded as text."""
        marks = self._marks
        if not self._knows_developer:
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        self._check_variables(variables or {})
        settings = {name: marks.escape(value) for name, value in (variables or {}).items()}
        render = partial(self._render, settings | {"add_generation_prompt": add_generation_prompt})

        conversation = Conversation(list(map(marks.escape_message, messages)), marks.escape(tools))
        if continue_final_message:
            conversation.messages[-1] = _with_ending(conversation.messages[-1], ending := _new_ending())
        tool_format, is_own = choose_format(tool_call_parser, self.source)
        has_tools = is_own and "tools" in self.source
        has_calls = is_own and "tool_calls" in self.source
        fitted = fit(conversation, render, tool_format, has_tools=has_tools, has_calls=has_calls)
        text = tool_format.mend_prompt(render(fitted))
        if continue_final_message:
            text = _cut_at(text, ending)
        if expand:  # before encoding, since its white space may join the template's in one token
            text = text.replace(*expand)
        check_length(self._tokenizer, marks.unescape(text), max_tokens, "messages")
        return marks.encode(text)

    def encode_pair(self, query: str, document: str, instruction: str, *, add_generation_prompt: bool) -> list[int]:
        """For a reranker's template, which takes the roles that sentence-transformers gives it."""
        texts = {"system": instruction} if instruction else {}
        texts |= {"query": query, "document": document}
        messages = [{"role": role, "content": self._marks.escape(text)} for role, text in texts.items()]
        text = self._render({"add_generation_prompt": add_generation_prompt}, Conversation(messages, []))
        return self._marks.encode(text)

    def reads(self, variable: str) -> bool:
        return variable in self._plain.variables or variable in self._with_tools.variables

    def nearest_effort(self, effort: str, levels: Sequence[str]) -> str:
        """Of `levels`, which rise from "none", the nearest that the model knows. Only "none" turns thinking off."""
        thought_format = choose_thought_format("auto", self.source)
        known = (thought_format and thought_format.efforts) or levels
        place = levels.index(effort)
        candidates = [level for level in reversed(levels) if level in known and (level != "none" or level == effort)]
        candidates.sort(key=lambda level: abs(levels.index(level) - place))
        return next((level for level in candidates if self._plain.takes(reasoning_effort=level)), effort)

    def _render(self, settings: Json, conversation: Conversation) -> str:
        template = self._with_tools if conversation.tools else self._plain
        variables = {"messages": conversation.messages, "tools": conversation.tools or None}
        if conversation.tools and kimi_tools.SIGN in self.source:
            variables |= kimi_tools.tool_variables(conversation.tools, self._marks)
        try:
            return template.render({**settings, **variables, **self._tokenizer.roles})
        except Exception as error:  # a template can fail in any way that Python can
            cause = self._marks.unescape(str(error))
            raise InvalidRequest(f"The chat template refused these messages: {cause}", "messages") from None

    def _check_variables(self, variables: Json) -> None:
        for name, value in variables.items():
            if name in ("messages", "tools", "add_generation_prompt", *self._tokenizer.roles):
                raise InvalidRequest(f"chat_template_kwargs may not set {name}.", "chat_template_kwargs")
            # Clients send switches such as enable_thinking to every model. Anything else is content.
            if not self.reads(name) and value not in (True, False, None, "", [], {}):
                message = f"The chat template does not read chat_template_kwargs.{name}. Leave it out."
                raise InvalidRequest(message, "chat_template_kwargs")


def _new_ending() -> str:
    """A text to find the end of a message by. Its space shows whether the template trims the message."""
    return f"{secrets.randbelow(10**30):030} "


def _with_ending(message: Json, ending: str) -> dict[str, Any]:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + ending}
    *earlier, last = content
    return {**message, "content": [*earlier, {**last, "text": last["text"] + ending}]}


def _cut_at(text: str, ending: str) -> str:
    before, found, after = text.rpartition(ending.rstrip())
    if not found:
        message = "The chat template leaves out the end of the final message, so it cannot be continued."
        raise InvalidRequest(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def check_length(tokenizer: Tokenizer, text: str, max_tokens: int | None, param: str) -> None:
    if max_tokens is not None and tokenizer.surely_exceeds(text, max_tokens):
        raise prompt_too_long(max_tokens, param)


def prompt_too_long(max_tokens: int, param: str) -> InvalidRequest:
    message = f"The prompt has more than the maximum context length of {max_tokens} tokens. Shorten it."
    return InvalidRequest(message, param, "context_length_exceeded")


def load_chat_template(
    folder: Path | None,
    tokenizer: Tokenizer | None,
    override: str | None = None,
    fallback: Mapping[str, str] | None = None,  # templates by name, for when the folder has none
) -> ChatTemplate | None:
    if tokenizer is None:
        return None
    sources: Mapping[str, str] = {}
    if override:
        sources = {"default": _read_override(override)}
    elif folder:
        sources = find_templates(folder)
    if "default" not in sources:
        sources = fallback or {}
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
    """A model's templates by name."""
    additional = (folder / "additional_chat_templates").glob("*.jinja")
    return _main_templates(folder) | {path.stem: _read_template(path) for path in additional}


def _main_templates(folder: Path) -> dict[str, str]:
    """From the newest of the places where transformers has kept them."""
    if (path := folder / "chat_template.jinja").is_file():
        return {"default": _read_template(path)}
    for file in ("chat_template.json", "tokenizer_config.json"):
        if found := read_settings(folder / file).get("chat_template"):
            named = found if isinstance(found, list) else [{"name": "default", "template": found}]
            if all(map(_is_named_template, named)):
                return {each["name"]: each["template"] for each in named}
            raise _unusable(f"chat_template in {folder / file} is neither text nor a list of named templates.")
    if template := tekken_template(folder):
        return {"default": template}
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
