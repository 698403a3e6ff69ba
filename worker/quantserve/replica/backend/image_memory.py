"""Bounds the memory that the images of all requests take together, and gives it back to the system.

A request counts its files as they arrive, and gets a 429 if there is no room for them. It then waits until there is
room for all its pixels. It holds no pixels while it waits, so two requests can never wait for each other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from quantserve.api.errors import ApiError
from quantserve.api.options import ChatOptions
from quantserve.heap import trim_heap
from quantserve.replica.backend.images import image_refusal

_DECODER_THREADS = 2  # each needs several copies of its image at full size
_TRIM_DELAY_SECONDS = 0.5  # the front lets go of a request a moment after we do

_Result = TypeVar("_Result")


class ImageMemory:
    """Use it on the event loop only."""

    def __init__(self, options: ChatOptions) -> None:
        self.max_file_bytes = options.max_total_image_bytes
        self.file_bytes = 0
        self._max_pixel_bytes = options.max_total_pixel_bytes
        self._pixel_bytes = 0
        self._turn = asyncio.Lock()  # first come, first served, or small images could starve a large one
        self._freed = asyncio.Event()
        self._decoders = ThreadPoolExecutor(_DECODER_THREADS, "images")
        self._trim_is_due = False

    async def reserve_pixels(self, size: int) -> None:
        """`size` must be within the limit, as `ImageReader.pixel_bytes` ensures."""
        async with self._turn:
            while self._pixel_bytes + size > self._max_pixel_bytes:
                self._freed.clear()
                await self._freed.wait()
            self._pixel_bytes += size

    def release_pixels(self, size: int) -> None:
        self._pixel_bytes -= size
        self._freed.set()

    async def run_decoder(self, decode: Callable[..., _Result], *arguments: Any) -> _Result:
        def run() -> _Result:
            try:
                return decode(*arguments)
            finally:
                loop.call_soon_threadsafe(self.trim_soon)  # its request may have left long ago

        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._decoders, run)

    def trim_soon(self) -> None:
        if not self._trim_is_due:
            self._trim_is_due = True
            asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, self._trim)

    def _trim(self) -> None:
        self._trim_is_due = False
        self._decoders.submit(trim_heap)


class ImageLease:
    """One request's share of the ImageMemory, until the end of a `with` block."""

    def __init__(self, memory: ImageMemory) -> None:
        self._memory = memory
        self._file_bytes = 0
        self._pixel_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_pixels()
        if self._file_bytes:
            self._memory.file_bytes -= self._file_bytes
            self._memory.trim_soon()

    def count_file_bytes(self, size: int) -> None:
        """They count to the end, since the request's own message holds a data URL for that long."""
        limit = self._memory.max_file_bytes
        self._file_bytes += size
        self._memory.file_bytes += size
        if self._file_bytes > limit:
            raise image_refusal(f"The image files take more than {limit} bytes together (--max-total-image-bytes).")
        if self._memory.file_bytes > limit:
            message = f"Other requests' images fill the {limit} bytes of --max-total-image-bytes. Try again shortly."
            raise ApiError(429, message, code="queue_full", retry_after=1)

    async def reserve_pixels(self, size: int) -> None:
        await self._memory.reserve_pixels(size)
        self._pixel_bytes += size

    def release_pixels(self) -> None:
        if self._pixel_bytes:
            self._memory.release_pixels(self._pixel_bytes)
            self._pixel_bytes = 0
