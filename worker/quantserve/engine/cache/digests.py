"""The names under which the prefix cache keeps blocks."""

from __future__ import annotations

import hashlib
import struct
from array import array

from quantserve.engine.messages import Request
from quantserve.models.describe.caches import BLOCK_SIZE

_pack_block = struct.Struct(f"{BLOCK_SIZE}i").pack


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
        if block >= len(self._digests):
            self._extend(block + 1)
        return self._digests[block]

    def span(self, first: int, end: int) -> list[bytes]:
        if end > len(self._digests):
            self._extend(end)
        return self._digests[first:end]

    def _extend(self, blocks: int) -> None:
        digest = self._digests[-1] if self._digests else self._salt
        for start in range(len(self._digests) * BLOCK_SIZE, blocks * BLOCK_SIZE, BLOCK_SIZE):
            message = digest + _pack_block(*self._tokens[start : start + BLOCK_SIZE])
            for image in self._images:
                if start <= image.start < start + BLOCK_SIZE:
                    message += image.digest + array("i", (image.start, *image.grid))
            digest = hashlib.blake2b(message, digest_size=16).digest()
            self._digests.append(digest)
