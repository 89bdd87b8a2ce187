"""Files as phones and screenshot tools save them give the pixels that a viewer shows."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from slotwise.core import pixels
from tests.support.pictures import noise, png, saved

PICTURE = noise(0, 48, 32)
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def error(found, expected):
    assert (found.mode, found.size) == ("RGB", expected.size)
    return np.abs(np.asarray(found, int) - np.asarray(expected)).mean()


def claiming(width, height):
    """A PNG whose header has this size."""
    data = bytearray(png(0))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    "data",
    [
        saved(PICTURE),
        saved(PICTURE.convert("RGBA")),
        saved(PICTURE.quantize()),
        saved(PICTURE, "JPEG", quality=100, subsampling=0),
        saved(PICTURE, "JPEG", quality=100, subsampling=0, progressive=True),
        saved(PICTURE.convert("CMYK"), "JPEG", quality=100),
        saved(PICTURE, "JPEG", quality=100, subsampling=0) + b"a motion photo's video",
        saved(PICTURE, "JPEG", quality=100, subsampling=0, exif=b"Exif\0\0broken"),
        saved(PICTURE, "MPO", quality=100, subsampling=0, save_all=True, append_images=[noise(1)]),
        saved(PICTURE, "WEBP", lossless=True),
        saved(PICTURE, "WEBP", lossless=True, save_all=True, append_images=[noise(1, 48, 32)]),
        saved(PICTURE, "GIF", save_all=True, append_images=[noise(1, 48, 32)]),
    ],
    ids=lambda data: f"{len(data)} bytes",
)
def test_every_way_of_saving_gives_the_picture(data):
    assert error(pixels.decode(data), PICTURE) < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    stored = PICTURE.copy()
    stored.getexif()[0x0112] = orientation
    options = {"lossless": True, "quality": 100, "subsampling": 0, "exif": stored.getexif()}
    data, upright = saved(stored, format, **options), ImageOps.exif_transpose(stored)
    assert error(pixels.decode(data), upright) < 1
    assert pixels.size(data) == upright.size


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")]
)
def test_black_ink_on_nothing_stays_visible(mode, format):
    ink = Image.new("RGBA", (2, 1), (*BLACK, 0))
    ink.putpixel((0, 0), (*BLACK, 255))
    found = pixels.decode(saved(ink.convert(mode), format, lossless=True))
    assert [found.getpixel((x, 0)) for x in (0, 1)] == [BLACK, WHITE]


def test_sixteen_bits_of_grey_are_scaled():
    grey = Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16))
    assert np.asarray(pixels.decode(saved(grey)))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize("size", [(10_000, 10_000), (40_000, 1), (30_000, 30_000)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(size):
    with pytest.raises(pixels.BadImage, match="an image may have 67108864 pixels"):
        pixels.count(claiming(*size))


@pytest.mark.parametrize("data", [b"", b"<svg/>", saved(PICTURE, "TIFF"), saved(PICTURE, "BMP")])
def test_other_formats_are_refused(data):
    with pytest.raises(pixels.BadImage, match="not a PNG, JPEG, WebP or GIF"):
        pixels.decode(data)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused(format):
    rng, whole = random.Random(0), saved(PICTURE, format)
    with pytest.raises(pixels.BadImage):
        pixels.decode(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert pixels.decode(bytes(data)).mode == "RGB"
        except pixels.BadImage as refusal:
            assert "image" in str(refusal)
