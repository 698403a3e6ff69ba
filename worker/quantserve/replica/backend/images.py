"""From `image_url` parts to the patches that the vision tower reads."""

from __future__ import annotations

import asyncio
import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import httpx
import PIL.Image

from quantserve.api.options import ChatOptions
from quantserve.engine.messages import Image
from quantserve.errors import InvalidRequest
from quantserve.replica.backend import pixels
from quantserve_proto import inference_pb2 as pb

_FETCH_SECONDS = 10
_REDIRECTS = 3


class ImageReader:
    def __init__(self, vision: Any, options: ChatOptions, max_model_len: int) -> None:
        self._images = vision and vision.images
        self._options = options
        self._max_model_len = max_model_len

    async def load(self, messages: Sequence[pb.Message]) -> list[bytes]:
        """The messages' image files, in order."""
        urls = [part.image_url for message in messages for part in message.parts if part.HasField("image_url")]
        if urls and not self._images:
            raise _refusal("This model takes no images, or was started with --language-model-only.")
        if len(urls) > self._options.max_images:
            raise _refusal(f"A request may have at most {self._options.max_images} images (--max-images).")
        return [self._decode_data_url(url) if url.startswith("data:") else await self._fetch(url) for url in urls]

    def place(self, ids: list[int], files: Sequence[bytes]) -> tuple[list[int], list[Image]]:
        """Widen the template's one placeholder for each image to that image's tokens."""
        if not files:
            return ids, []
        placeholder = self._images.token_id
        if ids.count(placeholder) != len(files):
            raise _refusal("The chat template does not place images. Give one that does with --chat-template.")
        widened: list[int] = []
        images: list[Image] = []
        for token in ids:
            if token != placeholder:
                widened.append(token)
                continue
            file = files[len(images)]
            picture = self._open(file)
            rows, columns = self._images.grid(picture.height, picture.width)
            image = Image(
                start=len(widened),
                length=rows * columns,
                grid=(rows, columns),
                digest=hashlib.sha256(file).digest(),
                pixels=self._images.resize(picture),
            )
            images.append(image)
            widened += [placeholder] * (rows * columns)
            if len(widened) > self._max_model_len:
                message = f"The images exceed the maximum context length of {self._max_model_len} tokens."
                raise InvalidRequest(f"{message} Send fewer or smaller ones.", "messages", "context_length_exceeded")
        return widened, images

    def _open(self, file: bytes) -> PIL.Image.Image:
        limit = self._options.max_image_pixels
        try:
            return pixels.decode(file, limit)
        except pixels.TooManyPixels:
            raise _refusal(f"An image has more than {limit} pixels (--max-image-pixels).") from None
        except Exception:  # decoders fail in many ways
            raise _refusal(f"An image is damaged, or is none of {', '.join(pixels.FORMATS)}.") from None

    def _decode_data_url(self, url: str) -> bytes:
        header, _, payload = url.partition(",")
        try:
            file = base64.b64decode(payload) if header.endswith(";base64") else b""
        except ValueError:
            file = b""
        if not file:
            raise _refusal("An image's data URL must look like data:image/png;base64,...")
        self._check_size(len(file))
        return file

    async def _fetch(self, url: str) -> bytes:
        try:
            self._check_host(httpx.URL(url))
            async with asyncio.timeout(_FETCH_SECONDS), httpx.AsyncClient(timeout=None) as client:
                return await self._follow(client, httpx.URL(url))
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as error:
            raise _refusal(f"An image could not be fetched ({type(error).__name__}).") from None

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(1 + _REDIRECTS):
            async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as response:
                if response.next_request is not None:
                    self._check_host(url := response.next_request.url)
                    continue
                if response.status_code != 200:
                    raise _refusal(f"An image could not be fetched: {url.host} answered {response.status_code}.")
                file = bytearray()
                async for piece in response.aiter_raw():
                    file += piece
                    self._check_size(len(file))
                return bytes(file)
        raise _refusal(f"An image's URL redirects more than {_REDIRECTS} times.")

    def _check_host(self, url: httpx.URL) -> None:
        allowed = {host.lower() for host in self._options.allowed_media_domains}
        if url.scheme not in ("http", "https") or url.host not in allowed:
            raise _refusal(
                "Images are fetched only from the hosts in --allowed-media-domains. Send a data URL instead."
            )

    def _check_size(self, size: int) -> None:
        if size > self._options.max_image_bytes:
            raise _refusal(f"An image is larger than {self._options.max_image_bytes} bytes (--max-image-bytes).")


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages", "invalid_image")
