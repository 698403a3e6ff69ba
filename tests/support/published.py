"""Real vocabularies and chat templates, put together as each family's checkpoints have them."""

import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, normalizers
from transformers.convert_slow_tokenizer import TikTokenConverter

PUBLISHED = Path(sys.prefix) / "published"  # see published.txt
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Each vocabulary, with the templates of the checkpoints that use it. Qwen3.5's own, larger one is not published so.
TEMPLATES_OF = {
    "smollm2": ["smollm2"],
    "granite": ["granite"],
    "glm": ["glm4moe", "glm4_7"],
    "llama3": ["llama3", "llama3_1", "llama3_2"],
    "qwen": ["qwen2", "qwen2_5", "qwen2_5_vl", "qwen3", "qwen3_coder", "qwen3_5_think"],
    "r1_distill": ["deepseek_r1_distill"],
    "mistral_v1": ["mistral", "mistral_v2", "mistral_v3"],
    "mistral_v7": ["mistral", "mistral_medium_3_5"],
}

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_SPECIAL = "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
_QWEN_UNFLAGGED = "<tool_call> </tool_call> <|fim_prefix|> <tool_response> </tool_response> <think> </think>"
_R1_BOS, _R1_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001
_R1_UNFLAGGED = "<｜User｜> <｜Assistant｜> <think> </think> <tool_call> </tool_call>"  # noqa: RUF001
_GLM_SPECIAL = "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
_GLM_UNFLAGGED = _QWEN_UNFLAGGED + " <arg_key> </arg_key> <arg_value> </arg_value>"
_LLAMA_SPECIAL = "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|eot_id|>"


def template(name):
    if name == "granite":
        return json.loads(Path(hf_hub_download(GRANITE, "tokenizer_config.json")).read_text("utf-8"))["chat_template"]
    return (PUBLISHED / f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def reference_tokenizer(vocabulary):
    """As transformers has it."""
    assert PUBLISHED.is_dir(), "run `make install`"
    if vocabulary in ("smollm2", "granite"):
        return transformers.AutoTokenizer.from_pretrained({"smollm2": SMOL, "granite": GRANITE}[vocabulary])
    if vocabulary == "glm":  # its marks, on Qwen's words
        return _with_marks(_qwen_ranks(), _GLM_SPECIAL, _GLM_UNFLAGGED, eos_token="<|endoftext|>")
    if vocabulary == "llama3":
        ranks = TikTokenConverter(str(PUBLISHED / "llama_models/llama3/tokenizer.model")).converted()
        return _with_marks(ranks, _LLAMA_SPECIAL, "", bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")
    if vocabulary == "qwen":
        return _with_marks(_qwen_ranks(), _QWEN_SPECIAL, _QWEN_UNFLAGGED, eos_token="<|im_end|>")
    if vocabulary == "r1_distill":
        return _with_marks(_qwen_ranks(), f"{_R1_BOS} {_R1_EOS}", _R1_UNFLAGGED, bos_token=_R1_BOS, eos_token=_R1_EOS)
    file = {"mistral_v1": "tokenizer.model.v1", "mistral_v7": "mistral_instruct_tokenizer_241114.model.v7"}[vocabulary]
    return _from_sentencepiece(PUBLISHED / "mistral_common/data" / file)


@functools.cache
def _qwen_ranks():
    ranks = TikTokenConverter(str(PUBLISHED / "dashscope/resources/qwen.tiktoken"), _QWEN_WORDS).converted()
    ranks.normalizer = normalizers.NFC()
    return ranks


def _with_marks(ranks, special, unflagged, **roles):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=ranks, **roles)
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in special.split()], True)
    tokenizer.add_tokens([AddedToken(name, special=False, normalized=False) for name in unflagged.split()])
    return tokenizer


def _from_sentencepiece(model):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(model, Path(folder) / "tokenizer.model")
        return transformers.LlamaTokenizer.from_pretrained(folder)
