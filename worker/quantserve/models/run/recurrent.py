"""What a recurrent block keeps between steps."""

from __future__ import annotations

import torch


class RecurrentCache:
    def __init__(
        self, slots: int, history_shape: tuple[int, ...], state_shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.history = torch.zeros(slots, *history_shape, device=device)  # the convolution's earlier inputs
        self.states = torch.zeros(slots, *state_shape, device=device)
