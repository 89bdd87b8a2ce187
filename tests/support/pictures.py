"""Image files for tests."""

import base64
import io

import numpy as np
from PIL import Image


def noise(seed, width=128, height=96):
    """Blocks of colour, which survive scaling and differ from seed to seed."""
    blocks = np.random.default_rng(seed).integers(0, 256, (-(-height // 8), -(-width // 8), 3))
    return Image.fromarray(blocks.repeat(8, 0).repeat(8, 1)[:height, :width].astype(np.uint8))


def saved(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(seed, width=128, height=96):
    return saved(noise(seed, width, height))


def b64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{b64(data)}"


def image_part(source):
    """For chat completions, from a file's bytes or a URL."""
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}
