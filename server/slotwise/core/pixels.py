"""From an image file to the pixels that a person sees when they open it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, UnidentifiedImageError

from slotwise.core.images import Size

MOST_PIXELS = 2**26  # a phone's 50 million fit
LONGEST_SIDE = 2**15

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"an image may have {MOST_PIXELS} pixels, and {LONGEST_SIDE} on a side"
# Pillow's exif_transpose also rewrites the metadata, and fails on some that phones write.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", module=r"PIL\.")  # clients' files must not write to the log


class BadImage(ValueError):
    pass


def count(data: bytes) -> int:
    """How many pixels it has, from its header alone."""
    with _opened(data) as image:
        return image.width * image.height


def media_type(data: bytes) -> str:
    with _opened(data) as image:
        return "image/jpeg" if image.format == "MPO" else Image.MIME[str(image.format)]


def size(data: bytes) -> Size:
    """It is decoded whole, since damage may lie anywhere."""
    return decode(data).size


def decode(data: bytes) -> Image.Image:
    """The first frame as RGB: upright, and on white where it is transparent."""
    with _opened(data) as image:
        image.load()
        turn, flat = _turn(image), _flattened(image)
    return flat if turn is None else flat.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
                raise BadImage(f"it is {image.width} x {image.height}; {_TOO_LARGE}")
            yield image
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF image") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImage(f"the image is damaged: {error}") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows the picture all the same
        return None


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # converting would clip it to white
        image = image.point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    ground, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    ground.paste(image, mask=image)
    return ground
