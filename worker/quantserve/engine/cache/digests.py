"""The names under which the prefix cache keeps blocks."""

from __future__ import annotations

import hashlib
from array import array

from quantserve.engine.messages import Request
from quantserve.models.describe.caches import BLOCK_SIZE


class BlockDigests:
    """`digests[n]` names all that block n depends on: the salt, the adapter, and every token and image up to its end.

    Under LongRoPE it also depends on whether the sequence `is_short`.
    """

    def __init__(self, request: Request, tokens: list[int], *, is_short: bool) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._images = request.images
        salt = repr((is_short, request.adapter, request.cache_salt)).encode()
        self._salt = hashlib.sha256(salt).digest()  # of another length than a block's digest
        self._digests: list[bytes] = []

    def __getitem__(self, block: int) -> bytes:
        while len(self._digests) <= block:
            self._digests.append(self._next_digest())
        return self._digests[block]

    def _next_digest(self) -> bytes:
        start = len(self._digests) * BLOCK_SIZE
        previous = self._digests[-1] if self._digests else self._salt
        hasher = hashlib.blake2b(previous, digest_size=16)
        hasher.update(array("i", self._tokens[start : start + BLOCK_SIZE]))
        for image in self._images:
            if start <= image.start < start + BLOCK_SIZE:
                hasher.update(image.digest)
                hasher.update(array("i", (image.start, *image.grid)))
        return hasher.digest()
