"""The model sees what a person sees. PNGs and colour profiles are written here from their specifications."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from quantserve.replica.backend.pixels import decode

WHITE, BLACK, RED, GREEN, BLUE = [255] * 3, [0] * 3, [255, 0, 0], [0, 255, 0], [0, 0, 255]
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # PNG's colour types
CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
ORIENTATION = 0x0112
LOSSLESS = {"PNG": {}, "GIF": {}, "WEBP": {"lossless": True, "exact": True}, "JPEG": {"quality": 100, "subsampling": 0}}


def assert_shows(file, expected, within=0):
    image = decode(file, max_pixels=10_000)
    assert image.mode == "RGB"
    pixels, expected = np.asarray(image), np.asarray(expected)
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).max() <= within, pixels.tolist()


def grey(*values):
    return [[value] * 3 for value in values]


def saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **LOSSLESS.get(kind, {}), **settings)
    return file.getvalue()


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def scanline(samples, depth):
    bits = [int(bit) for sample in samples for bit in f"{sample:0{depth}b}"]
    return zlib.compress(b"\0" + np.packbits(bits).tobytes())


def png(colour_type, depth, samples, before=b"", after=b""):
    """One row of pixels, with more chunks before and after it."""
    header = struct.pack(">IIBBBBB", len(samples) // CHANNELS[colour_type], 1, depth, colour_type, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + before + chunk(b"IDAT", scanline(samples, depth)) + after + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def colour_key(*samples):
    return chunk(b"tRNS", struct.pack(f">{len(samples)}H", *samples))


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
def test_grey_of_any_depth_spans_black_to_white(depth):
    top = 2**depth - 1
    samples = [0, top // 3, top // 2, top]
    assert_shows(png(GREY, depth, samples), [grey(*(round(255 * sample / top) for sample in samples))])


@pytest.mark.parametrize(
    ("file", "row"),
    [
        (png(RGBA, 8, [0, 0, 0, 0, 0, 0, 0, 255, 255, 0, 0, 51]), [WHITE, BLACK, [255, 204, 204]]),
        (png(RGBA, 16, [0, 0, 0, 0, 0, 0, 65535, 65535, 0, 0, 0, 13107]), [WHITE, BLUE, *grey(204)]),
        (png(GREY_ALPHA, 8, [0, 0, 40, 255, 0, 51]), grey(255, 40, 204)),
        (png(GREY_ALPHA, 16, [0, 0, 40 * 257, 65535, 0, 13107]), grey(255, 40, 204)),
        (png(PALETTE, 2, [0, 1, 2], chunk(b"PLTE", bytes(9)) + chunk(b"tRNS", b"\x00\x33")), grey(255, 204, 0)),
        (png(PALETTE, 8, [0, 1], chunk(b"PLTE", bytes(RED * 2)) + chunk(b"tRNS", b"\xff\x00")), [RED, WHITE]),
        (png(GREY, 1, [0, 1], colour_key(0)), grey(255, 255)),
        (png(GREY, 1, [0, 1], colour_key(1)), grey(0, 255)),
        (png(GREY, 2, [0, 1, 2], colour_key(1)), grey(0, 255, 170)),
        (png(GREY, 4, [0, 1, 2], colour_key(2)), grey(0, 17, 255)),
        (png(GREY, 8, [0, 1, 2], colour_key(1)), grey(0, 255, 2)),
        (png(GREY, 16, [0, 2570, 2571], colour_key(2570)), grey(0, 255, 10)),
        (png(RGB, 8, [*RED, 255, 0, 1], colour_key(*RED)), [WHITE, [255, 0, 1]]),
        (png(RGB, 16, [2571, 0, 0, 2570, 0, 0, 2827, 0, 0], colour_key(2571, 0, 0)), [WHITE, [10, 0, 0], [11, 0, 0]]),
    ],
    ids=lambda value: f"type {value[25]} in {value[24]} bits" if isinstance(value, bytes) else "",
)
def test_every_kind_of_transparency_in_a_png_lies_on_white(file, row):
    assert_shows(file, [row])


def test_transparency_in_webp_lies_on_white():
    image = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 255, 255], [0, 0, 0, 51]]]))
    assert_shows(saved(image, "WEBP"), [[WHITE, BLUE, *grey(204)]])


@pytest.mark.parametrize("palette", [[*BLACK, *RED], [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]], ids=["colour", "grey"])
def test_transparency_in_a_gif_lies_on_white(palette):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette(palette)
    assert_shows(saved(image, "GIF", transparency=0, optimize=False), [[WHITE, palette[3:6]]])


def test_the_canvas_around_a_small_gif_frame_is_white():
    file = bytearray(saved(Image.new("RGB", (1, 1), "red"), "GIF"))
    file[6:8] = struct.pack("<H", 2)  # the canvas's width
    assert_shows(bytes(file), [[RED, WHITE]])


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_seen(kind):
    first, second = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    assert_shows(saved(first, kind, save_all=True, append_images=[second]), np.full((8, 8, 3), RED), within=2)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
def test_the_clear_margin_of_an_animation_is_white(kind):
    first, second = Image.new("RGBA", (4, 1)), Image.new("RGBA", (4, 1), "blue")
    first.paste("red", (2, 0, 4, 1))
    assert_shows(saved(first, kind, save_all=True, append_images=[second]), [[WHITE, WHITE, RED, RED]])


@pytest.mark.parametrize("blend", [0, 1], ids=["source", "over"])
def test_the_hidden_default_image_of_an_apng_is_not_seen(blend):
    frame = [*BLUE, 255, *BLACK, 0, *BLACK, 51]  # it covers the last three of four pixels
    control = chunk(b"fcTL", struct.pack(">5I2H2B", 0, 3, 1, 1, 0, 1, 1, 0, blend))
    data = chunk(b"fdAT", struct.pack(">I", 1) + scanline(frame, 8))
    file = png(RGBA, 8, [*RED, 255] * 4, before=chunk(b"acTL", struct.pack(">II", 1, 0)), after=control + data)
    assert_shows(file, [[WHITE, BLUE, WHITE, *grey(204)]])


# How an upright picture is stored under each of EXIF's orientations.
STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}
UPRIGHT = np.uint8([[RED, GREEN, BLUE], [WHITE, BLACK, RED]]).repeat(8, axis=0).repeat(8, axis=1)


def exif_of(orientation, *more_entries):
    entries = [struct.pack(">HHIHH", ORIENTATION, 3, 1, orientation, 0), *more_entries]
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "MPO"])
def test_exif_turns_a_picture_upright(kind, orientation):
    image = Image.fromarray(STORED[orientation](UPRIGHT))
    more = {"save_all": True, "append_images": [image], **LOSSLESS["JPEG"]} if kind == "MPO" else {}
    assert_shows(saved(image, kind, exif=exif_of(orientation), **more), UPRIGHT, within=2)


@pytest.mark.parametrize("xmp", ['<rdf:Description tiff:Orientation="6"/>', "<tiff:Orientation>6</tiff:Orientation>"])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_xmp_turns_a_picture_upright(kind, xmp):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    assert_shows(saved(Image.fromarray(STORED[6](UPRIGHT)), kind, xmp=xmp.encode(), pnginfo=text), UPRIGHT, within=2)


def test_a_png_is_both_turned_and_laid_on_white_with_its_exif_at_the_end():
    file = png(GREY, 16, [0, 2570], colour_key(0), after=chunk(b"eXIf", exif_of(6)[6:]))
    assert_shows(file, [grey(255), grey(10)])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_odd_exif_does_not_hide_a_picture(kind):
    resolution_as_text = struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    sideways = saved(Image.fromarray(STORED[6](UPRIGHT)), kind, exif=exif_of(6, resolution_as_text))
    assert_shows(sideways, UPRIGHT, within=2)
    for damaged in (b"Exif\0\0nonsense", b"Exif\0\0MM\0*"):
        assert_shows(saved(Image.fromarray(UPRIGHT), kind, exif=damaged), UPRIGHT, within=2)


def test_cmyk_and_ycck_show_their_inks():
    inks = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 51)), "JPEG")
    assert_shows(inks, np.full((8, 8, 3), [0, 204, 204]), within=2)

    # Cyan as YCCK is the YCbCr of red. Pillow inverts what it writes, and Adobe's marker says what the channels mean.
    file = bytearray(saved(Image.new("CMYK", (8, 8), (255 - 76, 255 - 85, 255 - 255, 51)), "JPEG"))
    file[file.index(b"Adobe") + 11] = 2
    assert_shows(bytes(file), np.full((8, 8, 3), [0, 204, 204]), within=2)


def fixed_point(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(number * 65536) for number in numbers))


def icc_profile(device, space, connection, tags):
    d50 = fixed_point(0.9642, 1, 0.8249)
    tags = {b"wtpt": b"XYZ " + bytes(4) + d50, **tags}
    start = 132 + 12 * len(tags)
    table, data = struct.pack(">I", len(tags)), b""
    for name, value in tags.items():
        table += name + struct.pack(">II", start + len(data), len(value))
        data += value
    header = struct.pack(">I4xI", start + len(data), 0x02100000) + device + space + connection + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + d50).ljust(128, b"\0") + table + data


LINEAR = b"curv" + bytes(8)
LINEAR_GREY = icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": LINEAR})
# Linear light, with sRGB's red and blue primaries exchanged.
LINEAR_BGR = icc_profile(
    b"mntr",
    b"RGB ",
    b"XYZ ",
    {
        b"bXYZ": b"XYZ " + bytes(4) + fixed_point(0.43607, 0.22249, 0.01392),
        b"gXYZ": b"XYZ " + bytes(4) + fixed_point(0.38515, 0.71687, 0.09708),
        b"rXYZ": b"XYZ " + bytes(4) + fixed_point(0.14307, 0.06061, 0.71410),
        **dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], LINEAR),
    },
)
FIFTH = 124  # a fifth of full light, which is 51 on a linear scale, by sRGB's formula


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("WEBP", "RGB")]
)
def test_a_colour_profile_is_applied(kind, mode):
    image = Image.new("RGB", (8, 8), (255, 51, 51)).convert(mode)
    assert_shows(saved(image, kind, icc_profile=LINEAR_BGR), np.full((8, 8, 3), [FIFTH, FIFTH, 255]), within=2)


@pytest.mark.parametrize(
    ("colour_type", "depth", "samples"),
    [(GREY, 8, [51]), (GREY, 16, [13107]), (GREY_ALPHA, 8, [51, 255]), (GREY_ALPHA, 16, [13107, 65535])],
)
def test_a_grey_profile_is_applied(colour_type, depth, samples):
    profile = chunk(b"iCCP", b"linear\0\0" + zlib.compress(LINEAR_GREY))
    assert_shows(png(colour_type, depth, samples, profile), [grey(FIFTH)], within=1)


def test_a_printers_profile_is_applied():
    # A press whose coloured inks all print as L* 50 with no hue, which is 119 in sRGB.
    paper, coloured, black = [255, 128, 128], [128, 128, 128], [0, 128, 128]
    corners = bytes(paper + black + (coloured + black) * 7)
    ramp, identity = bytes(range(256)), fixed_point(1, 0, 0, 0, 1, 0, 0, 0, 1)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    press = icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
    file = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=press)
    assert_shows(file, np.full((8, 8, 3), 119), within=2)


@pytest.mark.parametrize("profile", [b"nonsense", LINEAR_BGR[:200], LINEAR_GREY], ids=["nonsense", "cut", "grey"])
def test_a_profile_that_cannot_apply_is_ignored(profile):
    assert_shows(saved(Image.fromarray(UPRIGHT), "PNG", icc_profile=profile), UPRIGHT)


def test_a_pngs_gamma_is_applied():
    def gamma(value):
        return chunk(b"gAMA", struct.pack(">I", value))

    assert_shows(png(GREY, 8, [0, 51, 255], gamma(100_000)), [grey(0, FIFTH, 255)], within=1)
    assert_shows(png(GREY, 8, [51], gamma(45_455)), [grey(51)])
    assert_shows(png(GREY, 8, [51], chunk(b"sRGB", b"\0") + gamma(100_000)), [grey(51)])


@pytest.mark.parametrize("title", ["gamma", "transparency", "icc_profile"])
def test_a_comment_is_no_setting(title):
    comments = PngImagePlugin.PngInfo()
    comments.add_text(title, "high")
    assert_shows(saved(Image.new("RGB", (1, 1), "red"), "PNG", pnginfo=comments), [[RED]])
