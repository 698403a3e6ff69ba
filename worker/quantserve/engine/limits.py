"""What an engine can take. A request is checked on its caller's thread, before it is queued."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from quantserve.engine.messages import Request
from quantserve.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    max_model_len: int
    vocab_size: int
    image_tokens: int  # of one image; 0 if a step need not hold it whole

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise InvalidRequest("The prompt is empty. Give it at least one token.", "prompt")
        length = len(request.prompt) + len(request.resumed)
        longest = self.max_model_len
        if request.sampling.max_tokens > len(request.resumed):
            longest -= 1  # room for one token of the answer
        if length > longest:
            raise InvalidRequest(
                f"The prompt has {length} tokens, but this model's maximum context length is {self.max_model_len}, "
                "the answer included. Shorten the prompt, or raise --max-model-len.",
                "prompt",
                "context_length_exceeded",
            )
        self._check_images(request)
        self._check_ids((*request.prompt, *request.resumed), "prompt")
        self._check_ids(request.sampling.logit_bias, "logit_bias")

    def _check_images(self, request: Request) -> None:
        """One that no step has room for would wait for ever."""
        most = self.image_tokens
        for image in request.images:
            if most and image.length > most:
                raise InvalidRequest(f"An image has {image.length} tokens, but this model takes {most}. Shrink it.")

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        if not ids:
            return
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"Token id {token} in {param} is outside the vocabulary. Use ids from 0 to {self.vocab_size - 1}.",
                    param,
                )
