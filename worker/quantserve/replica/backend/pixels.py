"""From an image file to what a person sees in it: upright 8-bit sRGB, on a white page."""

from __future__ import annotations

import io
import math
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import Blend, PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from quantserve.models.vision.images import Grid, ImageSpec

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_SRGB_GAMMA = 1 / 2.2
_GREY_LAYOUTS = ("1", "L;2", "L;4", "L", "LA", "I;16B", "LA;16B")  # Pillow's names for how a PNG stores samples
_GREY_STEPS = {"L;2": 85, "L;4": 17}  # what one step of a short sample is worth in 8 bits
_SETTINGS = ("gamma", "srgb", "transparency", "icc_profile")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class TooManyPixels(Exception):
    """Raised before any pixel is decoded."""


def size(file: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and height as stored, from the header alone. `decode` may swap them."""
    return _open_first_frame(file, max_pixels).size


def resized(file: bytes, max_pixels: int, spec: ImageSpec) -> tuple[Grid, np.ndarray]:
    """The grid of tokens, and the pixels that it covers."""
    picture = decode(file, max_pixels)
    return spec.grid(picture.height, picture.width), spec.resize(picture)


def check(file: bytes, max_pixels: int) -> None:
    decode(file, max_pixels)


def decode(file: bytes, max_pixels: int) -> Image.Image:
    """An RGB image; of an animation, its first frame. A damaged file raises whatever its decoder does."""
    image = _open_first_frame(file, max_pixels)
    # Pillow forgets these two when it loads. A first frame need not cover the canvas.
    frame_box = image.tile[0].extents if image.tile else None
    layout = str(image.tile[0].args) if image.format == "PNG" else image.mode
    image.load()
    for key in _SETTINGS:
        if isinstance(image.info.get(key), str):  # a PNG's comment with that title, which Pillow files alike
            del image.info[key]

    colours = _to_srgb(_colours(image, layout), image)
    alpha: Image.Image | None
    if layout == "RGB;16B" and "transparency" in image.info:
        alpha = _alpha_of_16_bit_rgb(image, _low_bytes(file, max_pixels))
    else:
        alpha = _alpha(image, layout)

    covers_canvas = frame_box in (None, (0, 0, *image.size))
    if alpha is None and covers_canvas and colours.mode == "RGB":
        page = colours  # a photo is spared two copies
    else:
        page = Image.new("RGB", image.size, "white")
        if not covers_canvas:
            colours = colours.crop(frame_box)
            alpha = alpha.crop(frame_box) if alpha else None
        page.paste(colours, frame_box, alpha)
    turn = _turn(image)
    return page if turn is None else page.transpose(turn)


def _open_first_frame(file: bytes, max_pixels: int) -> ImageFile:
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)  # reads only the header
    except Image.DecompressionBombError:
        raise TooManyPixels from None
    if image.width * image.height > max_pixels:
        raise TooManyPixels
    if isinstance(image, PngImageFile) and image.default_image:
        # Browsers never show this image. Pillow would let it shine through the real first frame.
        image.seek(1)
        image.blend_op = Blend.OP_SOURCE
    if isinstance(image, WebPImageFile) and image.is_animated:
        # The canvas around a small frame is clear even if no frame has alpha, where Pillow would make it black.
        image._mode = image.rawmode = "RGBA"
    return image


def _colours(image: Image.Image, layout: str) -> Image.Image:
    """The stored colours in 8 bits and without alpha, in the mode that a colour profile would describe."""
    if image.mode == "I;16":
        scaled = np.round(np.arange(2**16) / 257).astype(np.uint8)  # `convert` would clip at 255
        return Image.fromarray(scaled[np.asarray(image)])
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    if layout in _GREY_LAYOUTS:
        return image.convert("L")
    return _rgba(image).convert("RGB")  # Pillow warns when a palette with alpha goes straight to RGB


def _to_srgb(colours: Image.Image, source: Image.Image) -> Image.Image:
    if profile := source.info.get("icc_profile"):
        try:
            transform = ImageCms.buildTransform(
                ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB"), colours.mode, "RGB"
            )
            return transform.apply(colours)
        except (OSError, ImageCms.PyCMSError):
            pass  # viewers ignore a profile that is damaged, or is for another kind of colour
    gamma = source.info.get("gamma")  # a PNG's, which its sRGB chunk overrides
    if gamma and "srgb" not in source.info and not math.isclose(gamma, _SRGB_GAMMA, rel_tol=0.05):
        colours = colours.point(lambda value: round(255 * (value / 255) ** (_SRGB_GAMMA / gamma)))
    return colours


def _alpha(image: Image.Image, layout: str) -> Image.Image | None:
    """None for an opaque image."""
    if not image.has_transparency_data:
        return None
    if image.mode in ("L", "I;16"):
        # Pillow scales short samples, but not the one value that stands for "transparent".
        key = image.info["transparency"] * _GREY_STEPS.get(layout, 1)
        return Image.fromarray(np.asarray(image) != key)
    return _rgba(image).getchannel("A")


def _rgba(image: Image.Image) -> Image.Image:
    """Converting to its own mode would copy it, and hold the interpreter lock meanwhile."""
    return image if image.mode == "RGBA" else image.convert("RGBA")


def _alpha_of_16_bit_rgb(high_bytes: Image.Image, low_bytes: Image.Image) -> Image.Image:
    """Only a pixel that equals the transparent colour in all 16 bits is transparent."""
    high_key, low_key = np.divmod(high_bytes.info["transparency"], 256)
    differs = (np.asarray(high_bytes) != high_key) | (np.asarray(low_bytes) != low_key)
    return Image.fromarray(differs.any(axis=2))


def _low_bytes(file: bytes, max_pixels: int) -> Image.Image:
    """Pillow keeps the high byte of a 16-bit colour. Told the wrong byte order, it keeps the low one."""
    image = _open_first_frame(file, max_pixels)
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """From EXIF, or else XMP. `ImageOps.exif_transpose` also rewrites the other tags, and fails on odd ones."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None  # viewers show a picture with damaged EXIF as it is stored
