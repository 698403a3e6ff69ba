"""Python code that comes with a checkpoint. It is never run, so a checkpoint that depends on it is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from quantserve.checkpoint.files import Files

# Code that makers publish with their models, which transformers has since taken in and uses in its place.
_NOW_STOCK = (
    "configuration_deepseek.DeepseekV3Config",  # Kimi K2 has it too
    "modeling_deepseek.DeepseekV3ForCausalLM",
    "configuration_kimi_k25.KimiK25Config",
    "modeling_kimi_k25.KimiK25ForConditionalGeneration",
    "configuration_minimax_m2.MiniMaxM2Config",
    "modeling_minimax_m2.MiniMaxM2ForCausalLM",
    "configuration_nemotron_h.NemotronHConfig",
    "modeling_nemotron_h.NemotronHForCausalLM",
    "configuration_phi3.Phi3Config",
    "modeling_phi3.Phi3ForCausalLM",
)
# Moonshot's tokenizer, under both its names. `text/kimi.py` does what it does.
_BUILT_IN = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")


def find_own_code(files: Files, settings: Mapping[str, Any], auto_classes: Sequence[str]) -> str | None:
    """The class that `auto_map` puts in the place of one of transformers'.

    Converters often leave an entry behind without its file. Only the stock class can load such a checkpoint.
    """
    auto_map = settings.get("auto_map")
    if isinstance(auto_map, list):  # the spelling of older tokenizers
        auto_map = {"AutoTokenizer": auto_map}
    if not isinstance(auto_map, dict):
        return None
    for auto_class in auto_classes:
        entry = auto_map.get(auto_class)
        for reference in entry if isinstance(entry, list) else [entry]:
            if isinstance(reference, str) and not _is_known(reference) and _has_code(files, reference):
                return reference[:200]
    return None


def _is_known(reference: str) -> bool:
    """A quantized copy refers to the code in its maker's repository."""
    return reference.rpartition("--")[2] in (*_NOW_STOCK, *_BUILT_IN)


def _has_code(files: Files, reference: str) -> bool:
    """A reference is `module.Class`, or `org/repository--module.Class` for code that is kept elsewhere."""
    if "--" in reference:
        return True
    module = reference.rpartition(".")[0]
    return files.may_exist(f"{module}.py")
