"""From a request's text or messages to token ids."""

from __future__ import annotations

import json
from itertools import groupby
from typing import Any

from quantserve.api.limits import EFFORTS, THINKING_SWITCHES
from quantserve.api.options import ChatOptions
from quantserve.errors import InvalidRequest
from quantserve.models.vision.images import MarkupSpec
from quantserve.replica.backend.images import image_parts
from quantserve.text.parser import Thinking
from quantserve.text.template import ChatTemplate, check_length
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools import choose_format, choose_thought_format
from quantserve.text.tools.arguments import read_arguments
from quantserve.text.tools.format import THINK_TAGS
from quantserve_proto import inference_pb2 as pb

Json = dict[str, Any]
Input = pb.GenerateRequest | pb.TokenizeRequest

LONGEST_TOKENIZED = 1 << 18  # tokens of a text to count or to truncate, unless the context is longer
_CHARACTERS_A_TOKEN = 16  # far more than a prompt has, since a template may drop earlier thoughts
_LEAST_CHARACTERS = 1 << 21


class Prompts:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        options: ChatOptions,
        image_markup: MarkupSpec | None = None,
    ) -> None:
        self._image_markup = image_markup
        self.tokenizer = tokenizer
        self.template = template
        source = template.source if template else ""
        self._default_variables = options.default_chat_template_kwargs or {}
        self._tool_call_parser = options.tool_call_parser
        self.tool_format, _ = choose_format(options.tool_call_parser, source)
        parsed = choose_thought_format(options.reasoning_parser, source)
        self.parses_thoughts = parsed is not None
        thought_format = parsed or choose_thought_format("auto", source)
        self._reasons = thought_format is not None
        self.thought_format = thought_format or THINK_TAGS

    def need_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            message = f"This model has no tokenizer, which {param} needs. Send token ids, or serve it with --tokenizer."
            raise InvalidRequest(message, param, "no_tokenizer")
        return self.tokenizer

    def encode(self, request: Input, max_tokens: int) -> list[int]:
        tokenizer = self.need_tokenizer("messages" if request.messages else "prompt")
        if request.messages:
            ids = self._encode_messages(request, max_tokens)
            return tokenizer.with_special_tokens(ids) if request.add_special_tokens else ids
        check_length(tokenizer, request.prompt, max_tokens, "prompt")
        return tokenizer.encode(request.prompt, true_unless_set(request, "add_special_tokens"))

    def thinking(self, request: pb.GenerateRequest, ids: list[int]) -> Thinking:
        """What the model may do, whether or not its thoughts are parsed."""
        if not (self._reasons and request.messages and self.tokenizer):
            return Thinking.NO
        marks = self.thought_format
        if request.continue_final_message and request.messages[-1].role == "user":
            return Thinking.NO  # its marks are only text
        if request.continue_final_message and (begun := _text_of(request.messages[-1]).strip()):
            is_open = begun.startswith(marks.openers) and not any(closer in begun for closer in marks.closers)
            return Thinking.ALREADY if is_open else Thinking.NO
        return Thinking.after(self.tokenizer.decode(ids[-16:], skip_special_tokens=False), marks)

    def _encode_messages(self, request: Input, max_tokens: int) -> list[int]:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
            raise InvalidRequest(message, "messages", "no_chat_template")
        return self.template.encode(
            list(map(_message, request.messages)),
            tools=list(map(_tool, request.tools)),
            tool_call_parser=self._tool_call_parser,
            add_generation_prompt=opens_turn(request),
            continue_final_message=request.continue_final_message,
            variables=self._default_variables | _variables(request, self.template),
            max_tokens=max_tokens,
            expand=self._image_expansion(request),
        )

    def _image_expansion(self, request: Input) -> tuple[str, str] | None:
        if self._image_markup is None or not image_parts(request.messages):
            return None
        return self._image_markup.spelled(self.need_tokenizer("messages").roles)


def true_unless_set(request: Any, name: str) -> bool:
    return getattr(request, name) or not request.HasField(name)


def opens_turn(request: Input) -> bool:
    return true_unless_set(request, "add_generation_prompt") and not request.continue_final_message


def token_limit(request: Input, max_model_len: int) -> int:
    """Of its text, which may be longer than the context if it is only to be counted, or is to be cut."""
    if isinstance(request, pb.TokenizeRequest) or request.HasField("truncate_prompt_tokens"):
        return max(max_model_len, LONGEST_TOKENIZED)
    return max_model_len


def check_characters(request: Input, max_model_len: int) -> None:
    """Before the template, whose work on a long text cannot be interrupted for other threads."""
    characters = len(request.chat_template_kwargs_json) + sum(len(tool.description) for tool in request.tools)
    for message in request.messages:
        characters += len(_text_of(message)) + len(message.reasoning) + len(message.name) + len(message.tool_call_id)
        characters += sum(len(call.id) + len(call.name) + len(call.arguments_json) for call in message.tool_calls)
    if characters > max(_CHARACTERS_A_TOKEN * max_model_len, _LEAST_CHARACTERS):
        cause = f"The messages are far over the maximum context length of {max_model_len} tokens. Shorten them."
        raise InvalidRequest(cause, "messages", "context_length_exceeded")


def _variables(request: Input, template: ChatTemplate) -> Json:
    """As in vLLM, an effort also sets the switch that most templates have in its place."""
    variables = json.loads(request.chat_template_kwargs_json or "{}")
    if effort := request.reasoning_effort:
        for switch in THINKING_SWITCHES:
            if effort == "none" and variables.get(switch):
                raise InvalidRequest(f"reasoning_effort is none, but {switch} is true. Give one.", "reasoning_effort")
            variables.setdefault(switch, effort != "none")
        if template.reads("reasoning_effort"):
            variables["reasoning_effort"] = template.nearest_effort(effort, EFFORTS)
    return variables


def _text_of(message: pb.Message) -> str:
    return message.content or "\n".join(part.text for part in message.parts)


def _message(message: pb.Message) -> Json:
    """A message as transformers gives it to templates."""
    content: str | list[Json]
    if any(part.HasField("image_url") for part in message.parts):
        content = []
        for is_image, parts in groupby(message.parts, lambda part: part.HasField("image_url")):
            if is_image:
                content += [{"type": "image"} for _ in parts]
            else:
                content.append({"type": "text", "text": "".join(part.text for part in parts)})
    else:
        content = _text_of(message)
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": list(map(_tool_call, message.tool_calls)),
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def _tool_call(call: pb.ToolCall) -> Json:
    arguments = read_arguments(call.arguments_json)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _tool(tool: pb.Tool) -> Json:
    function: Json = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters_json:
        function["parameters"] = json.loads(tool.parameters_json)
    return {"type": "function", "function": function}
