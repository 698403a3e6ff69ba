"""From `image_url` parts to files, to their places in the prompt, and to pixels."""

from __future__ import annotations

import asyncio
import hashlib
import mmap
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import httpx
import numpy as np

from quantserve.api.children import ChildDied, in_child
from quantserve.api.errors import ApiError
from quantserve.api.offload import in_thread, joined
from quantserve.api.options import ChatOptions
from quantserve.engine.messages import Image
from quantserve.errors import InvalidRequest
from quantserve.models.describe.model import MMPROJ
from quantserve.models.vision.images import ImageSpec
from quantserve.models.vision.spec import VisionSpec
from quantserve.replica.backend import pixels
from quantserve.replica.backend.data_urls import DATA, file_in
from quantserve_proto import inference_pb2 as pb

_FETCH_SECONDS = 10
_REDIRECTS = 3
_THREAD_PIXELS = 1 << 20  # Pillow holds the interpreter lock while it allocates, so larger images need a process
_LARGE_PIXELS = 1 << 22  # decoding and resizing take about 20 bytes a pixel, so larger images go one at a time

T = TypeVar("T")
CountBytes = Callable[[int], None]
"""Is told of each piece of a file as it arrives, and may raise to refuse it."""


class ImageReader:
    def __init__(self, vision: VisionSpec | None, unserved_tower: str | None, options: ChatOptions) -> None:
        self._vision = vision
        self._unserved_tower = unserved_tower
        self._options = options
        self._large_image_lock = threading.Lock()

    async def load(
        self,
        messages: Sequence[pb.Message],
        count: CountBytes = lambda size: None,
        taken: Sequence[bytes] | None = None,
    ) -> list[bytes]:
        """The messages' image files, in order. `taken` are those of the data URLs, if they were taken out before."""
        parts = image_parts(messages)
        if parts and self._vision is None:
            raise self._text_only()
        if len(parts) > self._options.max_images:
            raise image_refusal(f"A request may have at most {self._options.max_images} images (--max-images).")
        files = []
        remaining = iter(taken or ())
        for part in parts:
            url = part.image_url
            if url.startswith(DATA):
                files.append(await in_thread(file_in, url) if taken is None else next(remaining))
                self._check_data(files[-1])
                count(len(files[-1]))
            else:
                files.append(await self._fetch(url, count))
        return files

    def place(self, ids: list[int], files: Sequence[bytes]) -> tuple[list[int], list[range]]:
        """Widen the prompt's one placeholder for each image to that image's tokens. It decodes nothing."""
        if not files:
            return ids, []
        placeholder = self._images.token_id
        if ids.count(placeholder) != len(files):
            raise image_refusal("The chat template does not place images. Give one that does with --chat-template.")
        widened: list[int] = []
        spans: list[range] = []
        for token in ids:
            if token == placeholder:
                length = self._token_count(files[len(spans)])
                spans.append(range(len(widened), len(widened) + length))
                widened += [placeholder] * length
            else:
                widened.append(token)
        return widened, spans

    def pixel_bytes(self, spans: Sequence[range]) -> int:
        """What these images take once they are decoded. More than all requests may hold is refused."""
        if not spans:
            return 0
        size = sum(map(len, spans)) * self._images.bytes_per_token
        limit = self._options.max_total_pixel_bytes
        if size > limit:
            raise image_refusal(
                f"The images take {size} bytes when decoded, and the limit is {limit} (--max-total-pixel-bytes). "
                "Send fewer or smaller ones."
            )
        return size

    def decode(self, file: bytes, span: range, cache_salt: bytes, *, may_use_child: bool = False) -> Image:
        (rows, columns), resized = self._run(pixels.resized, file, self._images, may_use_child=may_use_child)
        if rows * columns != len(span):
            raise image_refusal("An image is damaged: its header gives another size than its pixels have.")
        # The ranks reuse an encoded image by its digest, and the time saved would tell one key what another sent.
        digest = hashlib.sha256(cache_salt + hashlib.sha256(file).digest()).digest()
        own = _in_own_pages(resized)
        return Image(start=span.start, length=len(span), grid=(rows, columns), digest=digest, pixels=own)

    def check(self, file: bytes) -> None:
        """Refuse a file that `decode` would refuse, and keep nothing of it."""
        self._run(pixels.check, file, may_use_child=True)

    def _run(self, decoder: Callable[..., T], file: bytes, *arguments: Any, may_use_child: bool) -> T:
        width, height = self._size(file)
        turn = self._large_image_lock if width * height > _LARGE_PIXELS else nullcontext()
        run = in_child if may_use_child and width * height > _THREAD_PIXELS else operator.call
        with turn, self._refusing_bad_files():
            return run(decoder, file, self._options.max_image_pixels, *arguments)

    def _size(self, file: bytes) -> tuple[int, int]:
        with self._refusing_bad_files():
            return pixels.size(file, self._options.max_image_pixels)

    @property
    def _images(self) -> ImageSpec:
        if self._vision is None:
            raise self._text_only()
        return self._vision.images

    def _text_only(self) -> InvalidRequest:
        if self._unserved_tower == MMPROJ:
            return image_refusal(
                "A GGUF file holds no vision tower, and quantserve does not read mmproj files. "
                "Send text only, or serve the model's safetensors checkpoint."
            )
        if tower := self._unserved_tower:
            return image_refusal(f"quantserve does not run this model's {tower} vision tower. Send text only.")
        return image_refusal("This model takes no images, or was started with --language-model-only.")

    def _token_count(self, file: bytes) -> int:
        """Turning an image upright does not change it."""
        width, height = self._size(file)
        rows, columns = self._images.grid(height, width)
        return rows * columns

    @contextmanager
    def _refusing_bad_files(self) -> Iterator[None]:
        try:
            yield
        except pixels.TooManyPixels:
            limit = self._options.max_image_pixels
            raise image_refusal(f"An image has more than {limit} pixels (--max-image-pixels).") from None
        except ChildDied:  # not a 503, for which a gateway would try the same file on every replica
            message = "The process that decodes images died, of a damaged file or for lack of memory."
            raise ApiError(500, message, code="decoder_failed") from None
        except Exception:  # decoders fail in many ways
            raise image_refusal(f"An image is damaged, or is none of {', '.join(pixels.FORMATS)}.") from None

    def _check_data(self, file: bytes) -> None:
        if not file:
            raise image_refusal("An image's data URL must look like data:image/png;base64,...")
        self._check_size(len(file))

    async def _fetch(self, url: str, count: CountBytes) -> bytes:
        try:
            self._check_host(httpx.URL(url))
            async with asyncio.timeout(_FETCH_SECONDS), httpx.AsyncClient(timeout=None) as client:
                return await self._follow(client, httpx.URL(url), count)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as error:
            raise image_refusal(f"An image could not be fetched ({type(error).__name__}).") from None

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL, count: CountBytes) -> bytes:
        for _ in range(1 + _REDIRECTS):
            async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as response:
                if response.next_request is not None:
                    self._check_host(url := response.next_request.url)
                    continue
                if response.status_code != 200:
                    raise image_refusal(f"An image could not be fetched: {url.host} answered {response.status_code}.")
                pieces, size = [], 0
                async for piece in response.aiter_raw():
                    pieces.append(piece)
                    size += len(piece)
                    self._check_size(size)
                    count(len(piece))
                return await joined(pieces)
        raise image_refusal(f"An image's URL redirects more than {_REDIRECTS} times.")

    def _check_host(self, url: httpx.URL) -> None:
        allowed = {host.lower() for host in self._options.allowed_media_domains}
        if url.scheme not in ("http", "https") or url.host not in allowed:
            raise image_refusal(
                "Images are fetched only from the hosts in --allowed-media-domains. Send a data URL instead."
            )

    def _check_size(self, size: int) -> None:
        if size > self._options.max_image_bytes:
            raise image_refusal(f"An image is larger than {self._options.max_image_bytes} bytes (--max-image-bytes).")


def image_parts(messages: Sequence[pb.Message]) -> list[pb.Part]:
    return [part for message in messages for part in message.parts if part.HasField("image_url")]


def _in_own_pages(array: np.ndarray) -> np.ndarray:
    """A copy that goes back to the system with its last reference. malloc might keep it."""
    pages = mmap.mmap(-1, array.nbytes, flags=mmap.MAP_PRIVATE)
    copy = np.frombuffer(pages, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def image_refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages", "invalid_image")
