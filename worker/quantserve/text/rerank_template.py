"""The prompt in which a decoder is shown a query and a document."""

from __future__ import annotations

from quantserve.errors import CheckpointError, InvalidRequest
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import Tokenizer

# What Qwen3-Reranker was trained on. Its first checkpoints came with Qwen3's ordinary chat template.
_QWEN3 = r"""
{%- set texts = namespace(system='Given a web search query, retrieve relevant passages that answer the query') %}
{%- if messages[0].role == 'system' %}{% set texts.system = messages[0].content %}{% endif %}
{{- '<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct ' }}
{{- 'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n' }}
{{- '<Instruct>: ' + texts.system + '\n<Query>: ' + messages[-2].content + '\n<Document>: ' + messages[-1].content }}
{{- '<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n' -}}
"""


def choose_rerank_template(own: ChatTemplate | None, tokenizer: Tokenizer, *, may_be_qwens: bool) -> ChatTemplate:
    if own is not None and _is_for_pairs(own):
        return own
    if may_be_qwens:
        return ChatTemplate(tokenizer, _QWEN3)
    raise CheckpointError.of(
        "invalid_chat_template",
        "A decoder reranks through a chat template that writes the messages of the roles query and document. "
        "Give one with --chat-template.",
    )


def _is_for_pairs(template: ChatTemplate) -> bool:
    """An ordinary template may write any role, so it must also name this one."""
    if "'document'" not in template.source and '"document"' not in template.source:
        return False
    pairs = (("a", "b"), ("c", "b"), ("a", "c"))
    try:
        return len({tuple(template.encode_pair(*pair, "", add_generation_prompt=False)) for pair in pairs}) == 3
    except InvalidRequest:
        return False
