"""Images through every API, on the tiny hybrid with Qwen3.5's template and a tiny projector."""

import json
from functools import reduce
from operator import getitem

import pytest
from PIL import Image

from slotwise.cli.commands import connect
from slotwise.protocols import limits
from tests.support.command import slotwise
from tests.support.pictures import b64, data_url, image_part, noise, png, saved, text_part
from tests.support.random_models import write_hybrid
from tests.support.server import Server
from tests.support.weather import anthropic_client

SHOT, OTHER = png(1), png(2)
WRAPPER = len("<|vision_start|><|vision_end|>")  # at most, since this vocabulary spells them out
CALL = {"name": "shoot", "arguments": "{}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, real_template, projector):
    folder = tmp_path_factory.mktemp("media")
    model = write_hybrid(folder / "model.gguf", template=real_template("Qwen3.5-4B"))
    (folder / "shot.png").write_bytes(SHOT)
    flags = ("-c", 4096, "-np", 2, "--temp", 0, "-n", 12, "--reasoning", "off")
    flags += ("--mmproj", projector, "--media-path", folder, "--slot-save-path", folder)
    with Server(model, *flags) as server:
        server.media = folder
        yield server


def user(*parts):
    return {"role": "user", "content": list(parts)}


def chat(server, *messages, **fields):
    reply = server.openai.chat.completions.create(model="", messages=messages, extra_body=fields)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def respond(server, *items):
    reply = server.openai.responses.create(model="", input=items)
    assert server.post("/v1/responses/input_tokens", input=items)["input_tokens"] == (
        reply.usage.input_tokens
    )
    return reply.output_text, reply.usage.input_tokens


def message(server, *messages):
    api = anthropic_client(server).messages
    reply = api.create(model="", max_tokens=12, messages=messages)
    return reply.content[0].text, api.count_tokens(model="", messages=messages).input_tokens


def block(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": b64(data)},
    }


def refusal(server, *parts, **fields):
    response = server.http.post("/v1/chat/completions", json={"messages": [user(*parts)], **fields})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def encoded(server):
    return server.metrics()["slotwise:images_encoded_total"]


def test_every_api_shows_the_model_the_same_image(server):
    question = user(image_part(SHOT), text_part("What is it?"))
    expected = text, n_tokens = chat(server, question)
    assert text != chat(server, user(image_part(OTHER), text_part("What is it?")))[0]
    assert 12 < n_tokens - chat(server, user(text_part("What is it?")))[1] <= 12 + WRAPPER
    before = encoded(server)

    parts = {"type": "input_image", "image_url": data_url(SHOT)}, text_part("What is it?")
    assert respond(server, user(*parts)) == expected
    assert message(server, user(block(SHOT), text_part("What is it?"))) == expected
    counted = server.post("/v1/chat/completions/input_tokens", messages=[question])
    assert counted["input_tokens"] == n_tokens

    prompt = server.post("/apply-template", messages=[question])["prompt"]
    assert f"user\n{server.http.get('/props').json()['media_marker']}What is it?" in prompt
    native = server.post(
        "/completion", prompt={"prompt_string": prompt, "multimodal_data": [b64(SHOT)]}
    )
    assert (native["content"], native["tokens_evaluated"]) == expected
    assert encoded(server) == before


def test_a_tool_s_result_may_hold_an_image(server):
    def ask(data):
        call = {"id": "1", "type": "function", "function": CALL}
        result = {"role": "tool", "tool_call_id": "1", "content": [image_part(data)]}
        return chat(server, start, {"role": "assistant", "tool_calls": [call]}, result)

    start = user(text_part("Look."))
    expected = ask(SHOT)
    assert expected[0] != ask(OTHER)[0]
    output = [{"type": "input_image", "image_url": data_url(SHOT)}]
    result = {"type": "function_call_output", "call_id": "1", "output": output}
    assert (
        respond(server, start, {"type": "function_call", "call_id": "1", **CALL}, result)
        == expected
    )
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "1", "name": "shoot", "input": {}}],
    }
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block(SHOT)]}
    assert message(server, start, use, user(result)) == expected
    failed = server.post(
        "/v1/messages/count_tokens", messages=[start, use, user(result | {"is_error": True})]
    )
    assert failed["input_tokens"] > expected[1]


def test_a_computer_s_screenshot_is_seen(server):
    def answer(data):
        shot = {"type": "computer_screenshot", "image_url": data_url(data)}
        call = {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}}
        result = {"type": "computer_call_output", "call_id": "c", "output": shot}
        return respond(server, {"role": "user", "content": "Look."}, call, result)

    assert answer(png(1, 256, 96))[1] == answer(SHOT)[1] + 12


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "data": b64(SHOT), "mimeType": "image/png"},  # MCP's
        {"type": "image", "base64": b64(SHOT), "mime_type": "image/png"},  # LangChain's
        image_part(f" {data_url(SHOT)}\n"),
    ],
)
def test_other_ways_to_write_an_image_are_read(server, part):
    assert chat(server, user(part)) == chat(server, user(image_part(SHOT)))


def test_a_file_beside_an_image_is_left_out_with_a_word(server):
    chat(server, user(image_part(SHOT), {"type": "file", "file": {"file_id": "x"}}))
    assert "a note in place of each 'file'" in server.log


def test_an_image_that_cannot_be_resized_is_the_client_s_fault(server):
    assert "cannot take an image of 30000 x 1" in refusal(server, image_part(png(1, 30000, 1)))


def test_a_stored_response_keeps_its_image(server):
    first = [user({"type": "input_image", "image_url": data_url(SHOT)})]
    reply = server.openai.responses.create(model="", input=first)
    later = server.openai.responses.create(model="", input="And?", previous_response_id=reply.id)
    assert later.usage.input_tokens_details.cached_tokens >= reply.usage.input_tokens - 16


def test_a_file_a_turned_photo_and_a_webp_equal_the_png(server):
    turned = noise(1).transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[0x0112] = 6
    sources = (
        "file://shot.png",
        saved(turned, exif=turned.getexif()),
        saved(noise(1), "WEBP", lossless=True),
    )
    assert {chat(server, user(image_part(it))) for it in sources} == {
        chat(server, user(image_part(SHOT)))
    }


def test_text_that_spells_a_marker_stays_text(server):
    _, plain = chat(server, user(image_part(SHOT), text_part("?")))
    assert chat(server, user(image_part(SHOT), text_part("?<__media__>")))[1] > plain + 8


def test_a_slot_with_an_image_is_saved_after_a_crash(server):
    question = user(image_part(png(3)), text_part("What is in this picture of mine?"))
    expected = chat(server, question, id_slot=1)
    server.worker.kill()
    saved = server.post("/slots/1?action=save", filename="slot")
    server.post("/slots/1?action=erase")
    assert server.post("/slots/1?action=restore", filename="slot")["n_restored"] == saved["n_saved"]
    before = encoded(server)
    assert chat(server, question, id_slot=1) == expected and encoded(server) == before


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_part(b"GIF"), "it is not a PNG, JPEG, WebP or GIF image"),
        (image_part(SHOT[:-300]), "the image is damaged"),
        (image_part("data:image/png,raw"), "a data URL must be base64"),
        (image_part("/home/me/shot.png"), "it is neither a URL nor base64; write a file as"),
        (image_part("file://missing.png"), "there is no such file"),
        (image_part(saved(Image.new("1", (9000, 9000)))), "it is 9000 x 9000; an image may have"),
        ({"type": "image_url"}, "give the image as a URL or as base64"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "audio is not supported"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "video is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_is_named(server, part, cause):
    assert refusal(server, image_part(SHOT), part).startswith(f"messages[0].content[1]: {cause}")


def test_a_private_address_is_refused(server):
    assert "not a public address" in refusal(server, image_part(f"{server.url}/health"))


def test_what_is_past_a_limit_is_not_encoded(server):
    before = encoded(server)
    assert f"may have {limits.IMAGES} images" in refusal(server, *[image_part(OTHER)] * 257)
    large = image_part(saved(Image.new("1", (8000, 8000))))
    assert refusal(server, *[large] * 17).startswith("messages[0].content[16]: a request's images")
    assert "prompt is too long" in refusal(server, *[image_part(png(4, 512, 512))] * 17)
    assert refusal(server, image_part(SHOT + bytes(1 << 20)), n=100).startswith("n: ")
    assert encoded(server) == before


def test_a_raw_prompt_needs_a_marker_for_each_image(server):
    prompt = {"prompt_string": "no marker", "multimodal_data": [b64(SHOT)]}
    response = server.http.post("/completion", json={"prompt": prompt})
    assert "0 of <__media__> for 1 images" in response.json()["error"]["message"]


def test_a_model_without_a_projector_says_so(hybrid):
    prompt = {"prompt_string": "<__media__>", "multimodal_data": [b64(SHOT)]}
    response = hybrid.http.post("/completion", json={"prompt": prompt})
    assert response.status_code == 400 and "--mmproj" in response.text
    assert not hybrid.http.get("/props").json()["modalities"]["vision"]


def test_the_server_says_that_the_model_sees(server):
    assert server.http.get("/props").json()["modalities"]["vision"]
    listed = server.http.get("/v1/models").json()
    assert listed["data"][0]["architecture"]["input_modalities"] == ["text", "image"]
    assert "multimodal" in listed["models"][0]["capabilities"]


@pytest.mark.parametrize(
    ("agent", "path"),
    [
        ("opencode", ("provider", "slotwise", "models", "model.gguf", "attachment")),
        ("qwen", ("model", "generationConfig", "modalities", "image")),
        ("aider", ("openai/model.gguf", "supports_vision")),
    ],
)
def test_agents_are_told_that_the_model_sees(server, agent, path, capsys):
    connect.run([agent, "--url", server.url])
    assert reduce(getitem, path, json.loads(capsys.readouterr().out)) is True


def test_the_terminal_chat_sends_an_image(server, hybrid):
    (file := server.media / "my shot.png").write_bytes(SHOT)
    expected, _ = chat(server, user(image_part(SHOT), text_part("What is it?")))
    typed = f"/image missing.png\n/image '{file}'\nWhat is it?\n"
    done = slotwise("chat", "--url", server.url, stdin=typed)
    assert done.stdout.strip() == expected.strip()
    assert "cannot use missing.png: No such file" in done.stderr
    done = slotwise("chat", "--url", hybrid.url, "--image", file, "-p", "What is it?")
    assert done.returncode == 1 and "--mmproj" in done.stderr
