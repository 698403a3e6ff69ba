"""A checkpoint's own template tells its formats, and so do the names that vLLM's recipes give for it."""

import pytest

from quantserve.text.tools import FORMATS, choose_format, choose_thought_format
from tests.support import published
from tests.support.strict_templates import OWN

THINK = "</think>"
# By template: the format of its calls, what closes its thoughts, and vLLM's two names.
CHOICES = {
    "gptoss": ("harmony", "<|end|>", "openai", "openai_gptoss"),
    "gemma3": ("hermes", None, "hermes", "auto"),
    "gemma4_v2": ("gemma4", "<channel|>", "gemma4", "gemma4"),
    "gemma4_v10": ("gemma4", "<channel|>", "gemma4", "gemma4"),
    "phi3_5": ("hermes", None, "hermes", "auto"),
    "phi4": ("hermes", None, "hermes", "auto"),
    "phi4_mini": ("phi4_mini", None, "phi4_mini_json", "auto"),
    "phi4_mini_reasoning": ("phi4_mini", THINK, "phi4_mini_json", "deepseek_r1"),
    "ministral": ("mistral_v11", "[/THINK]", "mistral", "mistral"),
    "mistral_large_4": ("mistral_v11", "[/THINK]", "mistral", "mistral"),
    "mistral_listed": ("mistral", None, "mistral", "auto"),
    "deepseekv3": ("deepseek_v3", THINK, "deepseek_v3", "deepseek_r1"),
    "deepseekv3_v2": ("deepseek_v3", THINK, "deepseek_v3", "deepseek_r1"),
    "deepseekv3_v4": ("deepseek_v3", None, "deepseek_v3", "auto"),
    "deepseekv3_v5": ("deepseek_v31", THINK, "deepseek_v31", "deepseek_v3"),
    "deepseek_r1_distill": ("hermes", THINK, "hermes", "deepseek_r1"),
    "kimi": ("kimi_k2", THINK, "kimi_k2", "kimi_k2"),
    "nemotron_h": ("nemotron_json", THINK, "nemotron_json", "deepseek_r1"),
    "nemotron_3_nano": ("qwen3_coder", THINK, "qwen3_coder", "nano_v3"),
    "nemotron_3_ultra": ("qwen3_coder", THINK, "qwen3_coder", "nemotron_v3"),
    "qwen3": ("hermes", THINK, "hermes", "qwen3"),
    "qwen3_vl": ("hermes", None, "hermes", "auto"),
    "qwen3_thinking_2507": ("hermes", THINK, "hermes", "deepseek_r1"),
    "qwen3_coder_next": ("qwen3_coder", None, "qwen3_coder", "auto"),
    "qwen3_5_think": ("qwen3_coder", THINK, "qwen3_xml", "qwen3"),
    "granite": ("granite", None, "granite", "auto"),
    "glm4moe": ("glm45", THINK, "glm45", "glm45"),
    "minimax": ("minimax_m2", THINK, "minimax_m2", "minimax_m2"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_no_flag_is_needed_and_vllms_change_nothing(name):
    source = OWN.get(name) or published.template(name)
    calls, closer, tool_parser, reasoning_parser = CHOICES[name]
    assert choose_format("auto", source)[0] is choose_format(tool_parser, source)[0] is FORMATS[calls]
    found, named = (choose_thought_format(flag, source) for flag in ("auto", reasoning_parser))
    assert (found and found.closers[0]) == closer
    assert closer is None or (found.openers, found.after) == (named.openers, named.after)


def test_mistral_small_3_calls_in_its_own_way_though_its_template_shows_none():
    assert choose_format("auto", "[SYSTEM_PROMPT]{{ system }}[/SYSTEM_PROMPT][INST]") == (FORMATS["mistral"], False)
