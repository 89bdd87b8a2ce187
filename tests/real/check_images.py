"""SmolVLM-256M looks at pictures, through the official SDKs. All is greedy."""

import os

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.real.install import VISION_MODEL, VISION_PROJECTOR
from tests.support.pictures import b64, data_url, image_part, saved, text_part
from tests.support.server import Server
from tests.support.weather import anthropic_client

pytestmark = pytest.mark.timeout(900)


def circle(colour):
    picture = Image.new("RGB", (400, 100), "white")
    ImageDraw.Draw(picture).circle((200, 50), 45, colour)
    return saved(picture, "WEBP")


def word(text):
    """Black on nothing, and stored on its side."""
    picture = Image.new("RGBA", (400, 100))
    ImageDraw.Draw(picture).text((60, 10), text, "black", ImageFont.load_default(64))
    (exif := Image.Exif())[0x0112] = 6
    return saved(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)


def by_chat(server, data, question):
    messages = [{"role": "user", "content": [image_part(data), text_part(question)]}]
    reply = server.openai.chat.completions.create(model="any", messages=messages)
    return reply.choices[0].message.content


def by_responses(server, data, question):
    image = {"type": "input_image", "image_url": data_url(data)}
    content = [image, {"type": "input_text", "text": question}]
    items = [{"role": "user", "content": content}]
    return server.openai.responses.create(model="any", input=items).output_text


def by_messages(server, data, question):
    source = {"type": "base64", "media_type": "image/png", "data": b64(data)}
    content = [{"type": "image", "source": source}, text_part(question)]
    api, messages = anthropic_client(server).messages, [{"role": "user", "content": content}]
    return api.create(model="any", max_tokens=24, messages=messages).content[0].text


@pytest.fixture(scope="module")
def seeing():
    flags = ("-c", 4096, "-t", os.environ.get("THREADS", "-1"), "--temp", 0, "-n", 24)
    with Server(VISION_MODEL, "--mmproj", VISION_PROJECTOR, *flags) as server:
        yield server


@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
def test_it_answers_rightly(seeing, ask):
    for data, question, expected in [
        (circle("red"), "What color is the circle?", "red"),
        (circle("blue"), "What color is the circle?", "blue"),
        (circle("blue"), "What shape is this?", "circle"),
        (word("HARBOR"), "What word is written here?", "harbor"),
    ]:
        print(answer := ask(seeing, data, question))
        assert expected in answer.lower()
    assert seeing.metrics()["slotwise:images_encoded_total"] == 3
