"""Each request's last token, kept on the device for a next step that was written before it was known."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.engine.step import PENDING_TOKEN


class LastSamples:
    """Both methods can be recorded."""

    def __init__(self, max_requests: int, device: torch.device) -> None:
        self._tokens = torch.zeros(max_requests + 1, dtype=torch.int32, device=device)  # the last is for padding

    def keep(self, request_indexes: Tensor, tokens: Tensor) -> None:
        # A row with no token ends its request, but the next step is on its way and must not read before a table.
        self._tokens.index_copy_(0, request_indexes.long(), tokens.clamp(min=0))

    def fill_in(self, request_indexes: Tensor, tokens: Tensor) -> None:
        """Replace each pending one of `tokens`."""
        torch.where(tokens == PENDING_TOKEN, self._tokens.index_select(0, request_indexes), tokens, out=tokens)
