"""How each model family writes tool calls and reasoning: one file a family, which is listed here."""

from __future__ import annotations

from quantserve.text.tools import glm, granite, hermes, llama3, minimax, mistral, qwen3_coder
from quantserve.text.tools.format import THINK_TAGS, ThoughtFormat, ToolFormat

# In the order in which a chat template is searched for their signs.
FORMATS: dict[str, ToolFormat] = {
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
    glm.THOUGHT_ON_ONE_LINE,
    glm.THOUGHT,
    granite.WORDED_THOUGHT,
    granite.TAGGED_THOUGHT,
    mistral.THOUGHT,
    THINK_TAGS,
)

# By vLLM's names. Where a family has several forms, the template says which, and otherwise it is the first.
TOOL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    "glm45": (glm.CALLS, glm.CALLS_ON_ONE_LINE),
    "glm47": (glm.CALLS_ON_ONE_LINE, glm.CALLS),
    "granite": (granite.CALLS,),
    "granite4": (hermes.CALLS,),
    "hermes": (hermes.CALLS,),
    "llama3_json": (llama3.CALLS,),
    "llama4_json": (llama3.CALLS,),
    "minimax_m2": (minimax.CALLS,),
    "mistral": (mistral.LISTED_CALLS, mistral.NAMED_CALLS),
    "qwen3_coder": (qwen3_coder.CALLS,),
    "qwen3_xml": (qwen3_coder.CALLS,),
}
REASONING_PARSERS: dict[str, tuple[ThoughtFormat, ...]] = {
    "deepseek_r1": (THINK_TAGS,),
    "glm45": (glm.THOUGHT, glm.THOUGHT_ON_ONE_LINE),
    "glm47": (glm.THOUGHT_ON_ONE_LINE, glm.THOUGHT),
    "granite": (granite.WORDED_THOUGHT, granite.TAGGED_THOUGHT),
    "minimax_m2": (THINK_TAGS,),
    "minimax_m2_append_think": (minimax.THOUGHT_IN_CONTENT,),
    "mistral": (mistral.THOUGHT, THINK_TAGS),
    "qwen3": (THINK_TAGS,),
}

# Parsers and grammars read these as text, even where a tokenizer calls them special.
MARKUP: frozenset[str] = frozenset().union(
    *(each.marks for each in FORMATS.values()), *(each.marks for each in THOUGHT_FORMATS)
)


def choose_format(flag: str, template_source: str) -> tuple[ToolFormat, bool]:
    """The format to use, and whether the template itself can present tools in it."""
    taught = next((each for each in FORMATS.values() if _has_signs(template_source, each.signs)), None)
    if taught and (flag == "auto" or taught in TOOL_PARSERS[flag]):
        return taught, "tools" in template_source
    return TOOL_PARSERS["hermes" if flag == "auto" else flag][0], False


def choose_thought_format(flag: str, template_source: str) -> ThoughtFormat | None:
    if flag == "none":
        return None
    taught = next((each for each in THOUGHT_FORMATS if _has_signs(template_source, each.signs)), None)
    if flag == "auto" or taught in REASONING_PARSERS[flag]:
        return taught
    return REASONING_PARSERS[flag][0]


def _has_signs(source: str, signs: tuple[str, ...]) -> bool:
    return all(sign in source for sign in signs)
