"""A model that talks, chat requests that are hard to resume, and what a client makes of their streams."""

from collections import defaultdict

from tokenizers import Tokenizer

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # or a random model may think without end
_CITIES = {"type": "array", "items": {"enum": ["Paris", "東京"]}, "minItems": 100}
_VISIT = {"type": "object", "properties": {"cities": _CITIES}, "required": ["cities"], "additionalProperties": False}


def save_talker(folder):
    """A tiny random model with a tokenizer, and a chat template that knows tools."""
    from tests.support.checkpoints import random_llama, write_checkpoint
    from tests.support.tokenizers import END, TEMPLATES, save_tokenizer

    vocab_size = save_tokenizer(folder, TEMPLATES["hermes"])
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(END)
    write_checkpoint(folder, random_llama(vocab_size=vocab_size, eos_token_id=end, max_position_embeddings=1024))


def resumable_requests(max_tokens):
    """They all begin alike, so the gateway prefers the same replica for them."""
    common = {
        "messages": [{"role": "user", "content": "Tell a story."}],
        "tools": [{"type": "function", "function": {"name": "visit", "parameters": _VISIT}}],
        "max_tokens": max_tokens,
    }
    endless = common | {"tool_choice": "none", "extra_body": NO_THINKING | {"ignore_eos": True}}
    return {
        "greedy": endless | {"temperature": 0},
        "seeded": endless | {"temperature": 1, "seed": 7, "frequency_penalty": 0.5},
        "two choices": endless | {"temperature": 1, "seed": 8, "n": 2},
        "tool call": common | {"tool_choice": "required", "seed": 9, "extra_body": NO_THINKING},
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
