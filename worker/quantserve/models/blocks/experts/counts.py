"""Bring the experts' counts from the device to the host, beside the steps and not between them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from quantserve.models.blocks.experts.layer import Experts


class CountReader:
    """Making one sets the counts to zero, so no step may be in flight. Any thread may then `read`."""

    def __init__(self, blocks: Mapping[int, Experts], device: torch.device) -> None:
        self._counts = {layer: block.counts.zero_() for layer, block in blocks.items()}
        self._stream = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self._stream = torch.cuda.Stream(device)  # on the steps' own, a copy would wait for them

    def read(self) -> dict[int, np.ndarray]:
        """By layer. A step that is running may be counted in part."""
        if self._stream is None:
            return {layer: counts.numpy().copy() for layer, counts in self._counts.items()}
        torch.cuda.set_device(self._stream.device)  # or a new thread would open a context on GPU 0
        with torch.cuda.stream(self._stream):
            return {layer: counts.cpu().numpy() for layer, counts in self._counts.items()}
