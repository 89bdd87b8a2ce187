"""Questions about a screenshot, alone and beside a stream."""

import base64
import io
from functools import cache

from PIL import Image, ImageDraw

from benchmarks.client import Json, RunFailed
from benchmarks.inputs import code, headless_hybrid, hybrid_projector, smol_135m, smol_projector
from benchmarks.workload import Metric, elapsed, exactly, message, workload

QUESTIONS = ("What is on this screen?", "Which language is that?", "Do you see any mistake in it?")


@cache
def _screenshot() -> str:
    picture, file = Image.new("RGB", (1024, 640), "white"), io.BytesIO()
    ImageDraw.Draw(picture).text((8, 8), code(0, 2000), "black")
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def about_screenshot(question: str) -> Json:
    image = {"type": "image_url", "image_url": {"url": _screenshot()}}
    return exactly(8, {"role": "user", "content": [image, {"type": "text", "text": question}]})


@workload(
    headless_hybrid,
    "-c 8192 -np 4 -t 2",
    Metric("all three", "s", goal=2),
    Metric("the first", "s"),
    Metric("the other two", "s"),
    projector=hybrid_projector,
)
def screenshot(server):
    """Three conversations, one after the other, each ask a question about the same screenshot of
    640 tokens, and get 8 tokens. The projector is a random one of Qwen3.5's kind, with a quarter
    of the weights of the smallest real one.
    """
    first, *others = replies = [server.chat(about_screenshot(it)) for it in QUESTIONS]
    return elapsed(replies), elapsed([first]), elapsed(others)


@workload(
    smol_135m,
    "-c 8192 -np 4 -t 2",
    Metric("longest gap", "s", goal=2),
    Metric("the image's answer", "s"),
    Metric("both done", "s"),
    tuned=["-b 64"],
    projector=smol_projector,
)
def image_stall(server):
    """That screenshot arrives some ten tokens into a stream of 512, under a projector of the same
    size. The gap is the longest wait between two pieces of that stream's text.
    """
    story = exactly(512, message("user", "Tell a long story about a fox."))
    with server.meanwhile(story, after_chunks=10) as stream:
        other = server.chat(about_screenshot(QUESTIONS[0]))
    if stream.ended < other.first_token:
        raise RunFailed("the stream ended before the image was read")
    return stream.longest_gap, other.ended - other.sent, elapsed([stream, other])
