"""Greedy tokens about images, against a real llama-server. Part of `make test-parity`."""

import pytest

from tests.parity.check_native import both
from tests.support.pictures import b64, image_part, png, text_part

SMALL, WIDE, TALL = png(1), png(2, 700, 300), png(3, 90, 410)
CONTENTS = [
    [image_part(SMALL), text_part("What is this?")],
    [image_part(SMALL), text_part("And what else is it?")],
    [
        text_part("Compare"),
        image_part(WIDE),
        text_part("with"),
        image_part(TALL),
        text_part("now."),
    ],
    [image_part(TALL), image_part(TALL)],
]
EXACT = ("-c", 4096, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--temp", 0, "-n", 32)


@pytest.mark.parametrize(
    ("model", "mmproj", "flags"),
    [
        ("hybrid_model", "projector", ()),
        ("hybrid_model", "projector", ("--image-min-tokens", 30, "--image-max-tokens", 60)),
        ("dense_model", "projector", ()),
        ("swa_model", "gemma_projector", ()),
    ],
)
def test_greedy_tokens_are_equal(llama_server, model, mmproj, flags, request):
    model, mmproj = map(request.getfixturevalue, (model, mmproj))
    with both(llama_server, model, "--mmproj", mmproj, *EXACT, *flags) as clients:
        for content in CONTENTS:
            body = {"messages": [{"role": "user", "content": content}]}
            ours, theirs = (it.post("/v1/chat/completions", json=body).json() for it in clients)
            assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
            assert ours["choices"][0]["message"] == theirs["choices"][0]["message"]
        ours, theirs = map(complete, clients)
        assert ours == theirs and len(ours) == 32


def complete(client):
    marker = client.get("/props").json()["media_marker"]
    prompt = {
        "prompt_string": f"{marker} is not {marker}",
        "multimodal_data": [b64(WIDE), b64(SMALL)],
    }
    return client.post("/completion", json={"prompt": prompt, "return_tokens": True}).json()[
        "tokens"
    ]
