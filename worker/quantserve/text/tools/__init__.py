"""How each model family writes tool calls and reasoning: one file a family, which is listed here."""

from __future__ import annotations

from quantserve.text.tools import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama3,
    minimax,
    mistral,
    nemotron,
    phi,
    qwen3_coder,
)
from quantserve.text.tools.format import THINK_TAGS, ThoughtFormat, ToolFormat

# In the order in which a chat template is searched for their signs.
FORMATS: dict[str, ToolFormat] = {
    "harmony": harmony.CALLS,
    "gemma4": gemma.CALLS,
    "kimi_k2": kimi.CALLS,
    "deepseek_v3": deepseek.FENCED_CALLS,
    "deepseek_v31": deepseek.CALLS,
    "nemotron_json": nemotron.CALLS,
    "phi4_functools": phi.FUNCTOOLS_CALLS,
    "phi4_mini": phi.CALLS,
    "minimax_m2": minimax.CALLS,
    "glm47": glm.CALLS_ON_ONE_LINE,
    "glm45": glm.CALLS,
    "qwen3_coder": qwen3_coder.CALLS,
    "mistral_v11": mistral.NAMED_CALLS,
    "mistral": mistral.LISTED_CALLS,
    "granite": granite.CALLS,
    "hermes": hermes.CALLS,
    "llama3_json": llama3.CALLS,
}
THOUGHT_FORMATS = (
    harmony.THOUGHT,
    gemma.THOUGHT,
    kimi.THOUGHT,
    deepseek.R1_THOUGHT,
    deepseek.THOUGHT,
    nemotron.THOUGHT,
    nemotron.THOUGHT_ON_ONE_LINE,
    phi.THOUGHT,
    glm.THOUGHT_ON_ONE_LINE,
    glm.THOUGHT,
    granite.WORDED_THOUGHT,
    granite.TAGGED_THOUGHT,
    mistral.THOUGHT,
    THINK_TAGS,
)

# By vLLM's names. Where a family has several forms, the template says which, and otherwise it is the first.
TOOL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    "deepseek_v3": (deepseek.FENCED_CALLS, deepseek.CALLS),
    "deepseek_v31": (deepseek.CALLS, deepseek.FENCED_CALLS),
    "gemma4": (gemma.CALLS,),
    "glm45": (glm.CALLS, glm.CALLS_ON_ONE_LINE),
    "glm47": (glm.CALLS_ON_ONE_LINE, glm.CALLS),
    "granite": (granite.CALLS,),
    "granite4": (hermes.CALLS,),
    "hermes": (hermes.CALLS,),
    "kimi_k2": (kimi.CALLS,),
    "llama3_json": (llama3.CALLS,),
    "llama4_json": (llama3.CALLS,),
    "minimax_m2": (minimax.CALLS,),
    "mistral": (mistral.LISTED_CALLS, mistral.NAMED_CALLS),
    "nemotron_json": (nemotron.CALLS,),
    "openai": (harmony.CALLS,),
    "phi4_mini_json": (phi.FUNCTOOLS_CALLS, phi.CALLS),
    "qwen3_coder": (qwen3_coder.CALLS,),
    "qwen3_xml": (qwen3_coder.CALLS,),
}
_THINKING = (THINK_TAGS, deepseek.THOUGHT, kimi.THOUGHT, nemotron.THOUGHT, nemotron.THOUGHT_ON_ONE_LINE)
REASONING_PARSERS: dict[str, tuple[ThoughtFormat, ...]] = {
    "deepseek_r1": _THINKING,
    "deepseek_v3": _THINKING,
    "gemma4": (gemma.THOUGHT,),
    "glm45": (glm.THOUGHT, glm.THOUGHT_ON_ONE_LINE),
    "glm47": (glm.THOUGHT_ON_ONE_LINE, glm.THOUGHT),
    "granite": (granite.WORDED_THOUGHT, granite.TAGGED_THOUGHT),
    "kimi_k2": (kimi.THOUGHT,),
    "minimax_m2": (THINK_TAGS,),
    "minimax_m2_append_think": (minimax.THOUGHT_IN_CONTENT,),
    "mistral": (mistral.THOUGHT, THINK_TAGS),
    "nano_v3": _THINKING,
    "nemotron_v3": _THINKING,
    "openai_gptoss": (harmony.THOUGHT,),
    "qwen3": _THINKING,
    "super_v3": _THINKING,
}

# Parsers and grammars read these as text, even where a tokenizer calls them special.
MARKUP: frozenset[str] = frozenset().union(
    *(each.marks for each in FORMATS.values()), *(each.marks for each in THOUGHT_FORMATS)
)
# What an assistant's message may hold. Harmony's marks also begin and end the other roles' messages.
MARKUP_IN_A_TURN = MARKUP.difference(harmony.FRAMING)


def choose_format(flag: str, template_source: str) -> tuple[ToolFormat, bool]:
    """The format to use, and whether it is the template's own."""
    taught = next((each for each in FORMATS.values() if _has_signs(template_source, each.signs)), None)
    if taught and (flag == "auto" or taught is harmony.CALLS or taught in TOOL_PARSERS[flag]):
        return taught, True
    if flag == "auto":
        flag = "mistral" if mistral.SIGN_OF_A_CALLER in template_source else "hermes"
    return TOOL_PARSERS[flag][0], False


def choose_thought_format(flag: str, template_source: str) -> ThoughtFormat | None:
    taught = next((each for each in THOUGHT_FORMATS if _has_signs(template_source, each.signs)), None)
    if taught is harmony.THOUGHT:  # nothing else finds the answer among its headers
        return harmony.THOUGHT_IN_CONTENT if flag == "none" else taught
    if flag == "none":
        return None
    if flag == "auto" or taught in REASONING_PARSERS[flag]:
        return taught
    return REASONING_PARSERS[flag][0]


def _has_signs(source: str, signs: tuple[str, ...]) -> bool:
    return all(sign in source for sign in signs)
