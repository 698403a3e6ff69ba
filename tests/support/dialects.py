"""What the tests of Responses and Messages share."""

import base64
import io
import json

import anthropic
import openai
from PIL import Image

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
EVERY_BLOCK = f"<think>\nHm.\n</think>\n\nLet me look.\n{CALL}\nAnd again.\n{CALL}"
# The history that each dialect's test sends in its own words.
CHAT_HISTORY = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "content": "Let me look.",
            "tool_calls": [
                {"id": name, "function": {"name": "weather", "arguments": json.dumps({"city": name})}} for name in "AB"
            ],
        },
        {"role": "tool", "tool_call_id": "A", "content": "Rain"},
        {"role": "tool", "tool_call_id": "B", "content": "Sun"},
        {"role": "user", "content": "Thanks"},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "description": "Tells.", "parameters": CITY}}],
}


class ResponseStream:
    """Reads as `answers.Answer` does."""

    def __init__(self):
        self.text = ""

    @property
    def under_way(self):
        return len(self.text) > 12

    async def read(self, client, model, request):
        async with client.responses.stream(model=model, input="Tell a story.", **request) as stream:
            async for event in stream:
                self.text += getattr(event, "delta", "")
        return self.text, event.type, outline_of_response(event.response), event.response.usage.output_tokens


class MessageStream(ResponseStream):
    async def read(self, client, model, request):
        url = str(client.base_url).removesuffix("/v1/")
        asked = [{"role": "user", "content": "Tell a story."}]
        async with (
            anthropic_client(url, anthropic.AsyncAnthropic) as own,
            own.messages.stream(model=model, messages=asked, **request) as stream,
        ):
            async for text in stream.text_stream:
                self.text += text
            message = await stream.get_final_message()
        return self.text, message.stop_reason, outline_of_message(message), message.usage.output_tokens


def png_base64():
    file = io.BytesIO()
    Image.new("RGB", (56, 28), "red").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def openai_client(url):
    """It validates every reply and event against its own types."""
    return openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, _strict_response_validation=True)


def anthropic_client(url, kind=anthropic.Anthropic, **keys):
    return kind(base_url=url, **keys or {"api_key": "key"}, max_retries=0, _strict_response_validation=True)


def outline_of_response(response):
    return [
        (item.type, item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


def outline_of_message(message):
    return [
        (block.type, block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]
