"""From a request's text or messages to token ids."""

from __future__ import annotations

import json
from itertools import groupby
from typing import Any

from quantserve.api.options import ChatOptions
from quantserve.errors import InvalidRequest
from quantserve.text.parser import Thinking
from quantserve.text.template import ChatTemplate, check_length
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools import choose_format, choose_thought_format
from quantserve.text.tools.arguments import read_arguments
from quantserve.text.tools.format import THINK_TAGS
from quantserve_proto import inference_pb2 as pb

Json = dict[str, Any]
Input = pb.GenerateRequest | pb.TokenizeRequest


class Prompts:
    def __init__(self, tokenizer: Tokenizer | None, template: ChatTemplate | None, options: ChatOptions) -> None:
        self.tokenizer = tokenizer
        self.template = template
        source = template.source if template else ""
        self._default_variables = options.default_chat_template_kwargs or {}
        self._tool_call_parser = options.tool_call_parser
        self.tool_format, _ = choose_format(options.tool_call_parser, source)
        thought_format = choose_thought_format(options.reasoning_parser, source)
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
        if not (self._reasons and request.messages and self.tokenizer):
            return Thinking.NO
        return Thinking.after(self.tokenizer.decode(ids[-16:], skip_special_tokens=False), self.thought_format)

    def _encode_messages(self, request: Input, max_tokens: int) -> list[int]:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
            raise InvalidRequest(message, "messages", "no_chat_template")
        return self.template.encode(
            list(map(_message, request.messages)),
            tools=list(map(_tool, request.tools)),
            tool_call_parser=self._tool_call_parser,
            add_generation_prompt=true_unless_set(request, "add_generation_prompt"),
            variables=self._default_variables | json.loads(request.chat_template_kwargs_json or "{}"),
            max_tokens=max_tokens,
        )


def true_unless_set(request: Any, name: str) -> bool:
    return getattr(request, name) or not request.HasField(name)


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
        content = message.content or "\n".join(part.text for part in message.parts)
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
