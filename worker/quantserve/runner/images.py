"""Images in a step: which rows they are, and on the first stage their embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import Chunk
from quantserve.models.interface import Model
from quantserve.runner.forward import ImageRows
from quantserve.runner.requests import RequestTable
from quantserve.runner.upload import upload


class Shown(NamedTuple):
    """The part of an image that one chunk holds."""

    digest: bytes
    tokens: slice  # of the image's own
    first_row: int  # in the step


def shown_images(chunks: Sequence[Chunk], requests: RequestTable, first_row: int = 0) -> list[Shown]:
    shown = []
    for index, chunk_start, chunk_end, _, _ in chunks:
        for image in requests.running[index].images:
            start = max(image.start, chunk_start)
            end = min(image.start + image.length, chunk_end)
            if start < end:
                tokens = slice(start - image.start, end - image.start)
                shown.append(Shown(image.digest, tokens, first_row + start - chunk_start))
        first_row += chunk_end - chunk_start
    return shown


def tokens_ahead(shown: Sequence[Shown], rows: int) -> np.ndarray:
    """For each row, how many tokens of its image follow it. Each chunk must hold all that is left of its images."""
    ahead = np.zeros(rows, np.int32)
    for _, tokens, first_row in shown:
        count = tokens.stop - tokens.start
        ahead[first_row : first_row + count] = np.arange(count)[::-1]
    return ahead


class ImageEncoder:
    """Encodes an image once, however many chunks it spans."""

    def __init__(self, model: Model, requests: RequestTable, device: torch.device) -> None:
        self._model = model
        self._requests = requests
        self._device = device
        self._embeddings: dict[bytes, Tensor] = {}
        self._unfinished: set[bytes] = set()  # a prefill has stopped inside these

    def drop(self, digests: Sequence[bytes]) -> None:
        for digest in digests:
            self._embeddings.pop(digest, None)
            self._unfinished.discard(digest)

    def encode(self, shown: Sequence[Shown]) -> ImageRows:
        # A finished image stays until others are shown, since a request's other choices come right after it.
        self.drop(list(self._embeddings.keys() - self._unfinished - {part.digest for part in shown}))
        rows: list[int] = []
        parts = []
        for digest, tokens, first_row in shown:
            if digest not in self._embeddings:
                self._embeddings[digest] = self._model.encode_image(self._requests.pixels[digest])
            parts.append(self._embeddings[digest][tokens])
            rows += range(first_row, first_row + len(parts[-1]))
            if tokens.stop < len(self._embeddings[digest]):
                self._unfinished.add(digest)
            else:
                self._unfinished.discard(digest)
        return ImageRows(upload(rows, torch.int64, self._device), torch.cat(parts))
