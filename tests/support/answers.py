"""Chat requests that are hard to resume, and what a client makes of their streams."""

from collections import defaultdict

_CITIES = {"type": "array", "items": {"enum": ["Paris", "東京"]}, "minItems": 40, "maxItems": 40}
_VISIT = {"type": "object", "properties": {"cities": _CITIES}, "required": ["cities"], "additionalProperties": False}


def resumable_requests(max_tokens):
    common = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": max_tokens}
    endless = common | {"extra_body": {"ignore_eos": True}}
    return {
        "greedy": endless | {"temperature": 0},
        "seeded": endless | {"temperature": 1, "seed": 7, "frequency_penalty": 0.5},
        "two choices": endless | {"temperature": 1, "seed": 8, "n": 2},
        "tool call": common
        | {
            "seed": 9,
            "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
            "tools": [{"type": "function", "function": {"name": "visit", "parameters": _VISIT}}],
            "tool_choice": {"type": "function", "function": {"name": "visit"}},
        },
    }


class Answer:
    """Joins a chat stream. `said` is equal for equal answers, however they were cut into chunks."""

    def __init__(self):
        self.said = defaultdict(str)
        self.ids = set()

    @property
    def under_way(self):
        return any(len(text) > 12 for (_, part), text in self.said.items() if part in ("content", "arguments"))

    async def read(self, client, model, request):
        options = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        async for chunk in await client.chat.completions.create(**request, **options):
            self.ids.add(chunk.id)
            if chunk.usage:
                self.said[0, "usage"] += f"{chunk.usage.prompt_tokens}+{chunk.usage.completion_tokens}"
            for choice in chunk.choices:
                self._add(choice.index, role=choice.delta.role, content=choice.delta.content, end=choice.finish_reason)
                for call in choice.delta.tool_calls or ():
                    self._add(choice.index, name=call.function.name, arguments=call.function.arguments)
        assert len(self.ids) == 1
        return self.said

    def _add(self, index, **parts):
        for part, text in parts.items():
            if text:
                self.said[index, part] += text
