"""Choosing a template, and running it."""

import json

import pytest

from slotwise.chat.frontend import ChatFrontend
from slotwise.chat.templates.jinja import Template
from slotwise.chat.templates.sources import built_in
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.settings import Settings
from tests.support.chats import (
    Speaker,
    assistant,
    calling,
    request,
    result,
    system,
    user,
    vocabulary_for,
)

ECHO = "{% for m in messages %}\n[é {{ m.content }}]\n{% endfor %}\n"


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return vocabulary_for("<|im_start|><|im_end|>", tmp_path_factory.mktemp("v") / "v.gguf")


@pytest.mark.parametrize(
    "saved",
    [
        ECHO.encode(),
        ECHO.replace("\n", "\r\n").encode("utf-8-sig"),
        ECHO.encode("utf-16"),
        json.dumps(ECHO).encode(),
        json.dumps({"chat_template": ECHO}).encode(),
        json.dumps({"chat_template": [{"name": "default", "template": ECHO}]}).encode(),
    ],
)
def test_a_template_file_is_read_as_people_save_it(vocabulary, tmp_path, saved):
    (path := tmp_path / "template").write_bytes(saved)
    assert Speaker(vocabulary, "", chat_template_file=path).text(user("hi"), tools=()) == "[é hi]\n"


@pytest.mark.parametrize(
    "saved, cause",
    [
        ("a\n{% if %}", "line 2"),
        ("", "does not print the user's message"),
        ("{{ raise_exception('no way') }}", "no way"),
        ('{"eos_token": "x"}', "no chat_template"),
        ("\n<!DOCTYPE html>{{ messages }}", "web page"),
        ("```jinja\n{{ messages }}\n```", "Markdown fence"),
        ('{"chat_template": "{{ messages }}",\n}', "not valid JSON.*line"),
    ],
)
def test_a_bad_template_file_stops_the_start(vocabulary, tmp_path, saved, cause):
    (path := tmp_path / "template").write_text(saved)
    with pytest.raises(StartupError, match=cause) as failure:
        Speaker(vocabulary, ECHO, chat_template_file=path)
    assert str(path) in str(failure.value)


def test_the_flag_takes_a_name_or_a_template(vocabulary):
    for name in built_in():
        assert Speaker(vocabulary, ECHO, chat_template=name).chat.template_name == name
    assert Speaker(vocabulary, "", chat_template=ECHO).chat.template_source == ECHO
    with pytest.raises(StartupError, match="chatml, chatml-thinking"):
        Speaker(vocabulary, ECHO, chat_template="chatlm")


@pytest.mark.parametrize("source", ["", "chatml", "{% if %}", "{{ 1 / 0 }}"])
def test_a_missing_or_broken_template_is_replaced_with_a_warning(vocabulary, caplog, source):
    text = Speaker(vocabulary, source).text(user("hi"), tools=())
    assert text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert "using chatml" in caplog.text


def test_no_real_template_is_replaced(speakers):
    assert {speaker.chat.template_name for speaker in speakers.values()} == {"from the model"}


def test_the_replacement_thinks_if_the_vocabulary_can(tmp_path):
    vocabulary = vocabulary_for("<|im_end|><think><tool_call>", tmp_path / "v.gguf")
    assert Speaker(vocabulary, "").chat.template_name == "chatml-thinking"


def test_a_models_second_template_serves_requests_with_tools(vocabulary, real_template):
    source = real_template("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use")
    metadata = {"tokenizer.chat_template": ECHO, "tokenizer.chat_template.tool_use": source}
    chat = ChatFrontend(vocabulary, metadata, Settings())
    assert chat.render(request(user("hi"), tools=())) == "[é hi]\n"
    assert chat.render(request(user())) == Speaker(vocabulary, source).text(user())


def test_a_requests_variables_go_on_top_of_the_flags(vocabulary):
    source = "{{ a }}{{ b }}{{ messages[0].content }}"
    speaker = Speaker(vocabulary, source, chat_template_kwargs={"a": 1, "b": 2})
    assert speaker.text(user("!"), tools=(), template_kwargs={"b": 3, "messages": []}) == "13!"


def test_a_templates_error_is_the_clients(vocabulary):
    speaker = Speaker(vocabulary, "{{ raise_exception(why) if why }}{{ messages[0].content }}")
    with pytest.raises(RequestError, match="not <that>") as refusal:
        speaker.text(user(), template_kwargs={"why": "not <that>"})
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ {}.__class__.mro() }}",
        "{{ namespace().__class__.mro() }}",
        "{% set n = namespace(f='{0.__class__.__name__}'.format) %}{{ 1 / n.f(1) | length }}",
        "{% include 'x' %}",
        "{{ range(10**9) }}",
    ],
)
def test_templates_run_in_a_sandbox(source):
    with pytest.raises(RequestError):
        Template(source).render([])


def test_a_rendering_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr("slotwise.chat.templates.jinja.PATIENCE", 0.01)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}.{% endfor %}{% endfor %}"
    with pytest.raises(RequestError, match="send fewer messages"):
        Template(endless).render([])


def test_nothing_is_escaped_as_html():
    assert Template("{{ '<a>' + 1 | tojson | safe }}").render([]) == "<a>1"


def test_json_is_plain_and_in_the_given_order():
    text = Template("{{ v | tojson }}").render([], variables={"v": {"z": "<é'>", "a": None}})
    assert text == """{"z": "<é'>", "a": null}"""


def test_a_template_without_tools_gets_them_as_text(vocabulary):
    messages = (system("Hi."), user(), calling("a", "b"), result("a", "1"), result("b", "2"))
    text = Speaker(vocabulary, "", chat_template="chatml").text(*messages)
    assert text.startswith(
        '<|im_start|>system\nHi.\n\nYou can call these tools:\n\n{"name": "read"'
    )
    assert text.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n'
        '</tool_call>\n<tool_call>\n{"name": "read", "arguments": {"path": "b"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\n1\n</tool_response>\n"
        "<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_prefill_can_be_turned_off(vocabulary):
    speaker = Speaker(vocabulary, "", chat_template="chatml", prefill_assistant=False)
    assert speaker.text(user(), assistant("So")).endswith("So<|im_end|>\n<|im_start|>assistant\n")


def test_our_thinking_template_only_ever_grows(vocabulary):
    speaker = Speaker(vocabulary, "", chat_template="chatml-thinking")
    messages = [user(), calling("a", reasoning="Hm."), result("a"), assistant("So.", "Ah."), user()]
    assert speaker.text(*messages).startswith(speaker.text(*messages[:3]) + "Ah.\n</think>")
    assert speaker.text(*messages[:3]).startswith(speaker.text(*messages[:1]) + "Hm.\n</think>")
