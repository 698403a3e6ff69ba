"""vLLM's truncate_prompt_tokens."""

from __future__ import annotations

from quantserve.replica.backend.prompts import true_unless_set
from quantserve.text.tokenizer import Tokenizer
from quantserve_proto import inference_pb2 as pb

_TEXT = -1  # stands for a text among token ids


def truncated(
    ids: list[int], request: pb.GenerateRequest, max_model_len: int, tokenizer: Tokenizer | None
) -> list[int]:
    """What the tokenizer put around the text, such as BOS, stays and counts."""
    kept = request.truncate_prompt_tokens
    if kept == -1:
        answer_tokens = request.max_tokens if request.HasField("max_tokens") else max(request.min_tokens, 1)
        kept = max(max_model_len - answer_tokens, 1)
    if len(ids) <= kept:
        return ids
    frame = [_TEXT]
    if tokenizer is not None and _adds_special_tokens(request):
        frame = tokenizer.with_special_tokens(frame)
    if len(frame) > kept:
        frame = [_TEXT]
    before = frame.index(_TEXT)
    after = len(frame) - before - 1
    if request.truncation_side == "right":
        return ids[: kept - after] + ids[len(ids) - after :]
    return ids[:before] + ids[len(ids) - (kept - before) :]


def _adds_special_tokens(request: pb.GenerateRequest) -> bool:
    if request.messages:
        return request.add_special_tokens
    return bool(request.prompt) and true_unless_set(request, "add_special_tokens")
