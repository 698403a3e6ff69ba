"""Each request's last token, kept on the device for a next step that was written before it was known."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import PENDING_TOKEN
from quantserve.runner.upload import upload


class LastSamples:
    def __init__(self, max_requests: int, device: torch.device) -> None:
        self._tokens = torch.zeros(max_requests, dtype=torch.int32, device=device)
        self._last_indexes: tuple[list[int], Tensor] | None = None

    def upload_indexes(self, request_indexes: list[int]) -> Tensor:
        """A decode step asks twice for the same ones, and often for those of the step before."""
        if self._last_indexes is None or self._last_indexes[0] != request_indexes:
            self._last_indexes = request_indexes, upload(np.array(request_indexes), torch.int64, self._tokens.device)
        return self._last_indexes[1]

    def keep(self, request_indexes: Tensor, tokens: Tensor) -> None:
        # A row with no token ends its request, but the next step is on its way and must not read before a table.
        self._tokens.index_copy_(0, request_indexes, tokens.clamp(min=0))

    def fill_in(self, request_indexes: Tensor, tokens: Tensor) -> None:
        """Replace each pending one of `tokens`."""
        torch.where(tokens == PENDING_TOKEN, self._tokens.index_select(0, request_indexes), tokens, out=tokens)
