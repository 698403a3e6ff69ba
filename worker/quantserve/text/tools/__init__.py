"""How each model family writes tool calls: one file a format, which parses it, renders it and gives its grammar."""

from __future__ import annotations

from quantserve.text.tools.format import ToolFormat
from quantserve.text.tools.json_call import HERMES, LLAMA3_JSON
from quantserve.text.tools.qwen3_coder import Qwen3Coder

# In the order in which a chat template is searched for their signs.
FORMATS: dict[str, ToolFormat] = {"qwen3_coder": Qwen3Coder(), "hermes": HERMES, "llama3_json": LLAMA3_JSON}


def choose_format(flag: str, template_source: str) -> tuple[ToolFormat, bool]:
    """The format to use, and whether the template itself can present tools in it."""
    taught = next((each for each in FORMATS.values() if each.sign in template_source), None)
    chosen = FORMATS.get(flag) or taught or HERMES
    return chosen, chosen is taught and "tools" in template_source
