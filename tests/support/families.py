"""What the models of a family say, as its published template or its maker's guide writes it."""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import json
import re
from dataclasses import dataclass

from tests.support import published
from tests.support.strict_templates import OWN
from tests.support.tokenizers import END, save_tokenizer

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ARGUMENTS = [{"city": "Łódź 🦊", "days": 3}, {"city": "12"}]
FIRST, SECOND = (json.dumps(each, ensure_ascii=False) for each in ARGUMENTS)
LISTED = json.dumps([{"name": "weather", "arguments": each} for each in ARGUMENTS], ensure_ascii=False)
_MARK = re.compile(r"<[|｜][^<> ]+>|<\w+\|>|</?[A-Z_\d]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Family:
    template: str
    thought: str  # of "Hm."
    calls: str  # with ARGUMENTS
    answer_opener: str = ""
    after_calls: str = END
    most_calls: int = 2
    thinks_if_told: bool = False

    @property
    def source(self):
        return OWN.get(self.template) or published.template(self.template)

    @property
    def marks(self):
        return sorted(set(_MARK.findall(self.source + self.thought + self.calls)))

    @property
    def variables(self):
        return {"enable_thinking": True, "thinking": True} if self.thinks_if_told else {}

    def save_tokenizer(self, folder):
        """A small vocabulary, in which each of the family's marks is a special token."""
        return save_tokenizer(folder, self.source, more_special=self.marks)


def _deepseek(separator, *calls):
    written = separator.join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in calls)
    return f"<｜tool▁calls▁begin｜>{written}<｜tool▁calls▁end｜>"


_KIMI = "".join(
    f"<|tool_call_begin|>functions.weather:{number}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    for number, arguments in enumerate([FIRST, SECOND])
)
FAMILIES = {
    "gpt-oss": Family(
        "gptoss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{FIRST}",
        answer_opener="<|channel|>final<|message|>",
        after_calls="<|call|>",
        most_calls=1,
    ),
    "Gemma 4": Family(
        "gemma4_v10",
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>Łódź 🦊<|"|>,days:3}<tool_call|>'
        '<|tool_call>call:weather{city:<|"|>12<|"|>}<tool_call|>',
        after_calls="<|tool_response>",
        thinks_if_told=True,
    ),
    "DeepSeek-R1": Family(
        "deepseekv3_v2",
        "<think>\nHm.\n</think>\n\n",
        _deepseek("\n", *(f"function<｜tool▁sep｜>weather\n```json\n{each}\n```" for each in (FIRST, SECOND))),
    ),
    "DeepSeek-V3.1": Family(
        "deepseekv3_v5",
        "Hm.</think>",
        _deepseek("", *(f"weather<｜tool▁sep｜>{each}" for each in (FIRST, SECOND))),
        thinks_if_told=True,
    ),
    "Kimi K2": Family("kimi", "<think>Hm.</think>", f"<|tool_calls_section_begin|>{_KIMI}<|tool_calls_section_end|>"),
    "Phi-4-mini": Family("phi4_mini_reasoning", "<think>\nHm.\n</think>\n\n", f"<|tool_call|>{LISTED}<|/tool_call|>"),
    "Ministral 3": Family(
        "ministral", "[THINK]Hm.[/THINK]", f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}"
    ),
    "Nemotron-H": Family("nemotron_h", "Hm.\n</think>\n\n", f"<TOOLCALL>{LISTED}</TOOLCALL>"),
    "Nemotron 3": Family(
        "nemotron_3_nano",
        "Hm.\n</think>\n",
        "<tool_call>\n<function=weather>\n<parameter=city>\nŁódź 🦊\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
}
