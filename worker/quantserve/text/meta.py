"""The `tokenizer.model` of Llama 3: tiktoken ranks, to which Meta's code adds special tokens and a chat format."""

from __future__ import annotations

from pathlib import Path

import tokenizers
from tokenizers import processors

from quantserve.errors import CheckpointError
from quantserve.text.byte_level import split_words
from quantserve.text.ranks import ranked_tokenizer, read_ranks
from quantserve.text.sentencepiece import is_sentencepiece

BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
STOPS = (EOS, "<|eom_id|>", "<|eot_id|>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)

_NAMED = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id step_id "
    "start_header_id end_header_id eom_id eot_id python_tag image"
)
_SPECIAL_TOKENS = 256


def is_meta_tokenizer(folder: Path) -> bool:
    path = folder / "tokenizer.model"
    return path.is_file() and not (folder / "tokenizer.json").is_file() and not is_sentencepiece(path)


def convert_ranks(path: Path) -> tokenizers.Tokenizer:
    tokens = read_ranks(path)
    if tokens is None:
        raise CheckpointError.of(
            "unsupported_tokenizer",
            f"{path} is neither SentencePiece's nor Llama 3's, and there is no tokenizer.json beside it. "
            "Name a repository that has this model's tokenizer.json with --tokenizer.",
        )
    tokenizer = ranked_tokenizer(tokens, split_words(digits=3))
    names = _NAMED.split()
    names += [f"reserved_special_token_{2 + index}" for index in range(_SPECIAL_TOKENS - len(names))]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, len(tokens))])
    return tokenizer
