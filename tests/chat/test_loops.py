"""Templates that search the history are quick, and print what they would without shortcuts."""

import random
import sys

import pytest

from slotwise.chat.templates import jinja, loops
from slotwise.chat.templates.jinja import Template
from slotwise.core.errors import RequestError
from tests.support.chats import OSS, Speaker, assistant, calling, result, user

SEARCHERS = [
    *("google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.2", OSS),
    *("muse-glimmer", "thinkingmachines-Inkling", "upstage-Solar-Open-100B"),
]


def calls_made(speaker, n_rounds):
    rounds = ((calling(f"p{n}", reasoning="Hm."), result(f"p{n}")) for n in range(n_rounds))
    history, count = [user(), *(message for each in rounds for message in each)], 0

    def counting(*_):
        nonlocal count
        count += 1

    speaker.prepare(*history, salt="")
    sys.setprofile(counting)
    try:
        speaker.prepare(*history, salt="")
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", SEARCHERS)
def test_the_work_of_a_turn_is_linear_in_its_history(speakers, name):
    assert calls_made(speakers[name], 150) < 5.5 * calls_made(speakers[name], 30)


def random_history(seed):
    choices, messages = random.Random(seed), [user()]
    for n in range(14):
        paths = [f"p{choices.randrange(20)}-{at}" for at in range(choices.randint(1, 2))]
        messages += choices.choice(
            [
                [calling(*paths, reasoning=f"Why {n}."), *map(result, paths)],
                [calling(*paths, text=f"Now {n}."), *map(result, paths)],
                [assistant(f"Done {n}.", "So."), user(f"Next {n}.")],
            ]
        )
    return messages


def test_shortcuts_change_no_real_template_s_text(speakers, everywhere, monkeypatch):
    histories = [random_history(seed) for seed in range(2)]

    def check(speaker):
        template = speaker.chat._adapter.template
        ends = {"bos": template.bos, "eos": template.eos}
        quick = [speaker.text(*history) for history in histories]
        with monkeypatch.context() as patch:
            patch.setattr(loops.Shortcuts, "visit", lambda *_: None)
            patch.setattr(speaker.chat._adapter, "template", Template(template.source, **ends))
            assert [speaker.text(*history) for history in histories] == quick

    everywhere(check)


@pytest.mark.parametrize(
    "loop",
    [
        "m in messages %}{% if not ns.x %}{% if m.id == key %}{% set ns.x = m.n %}{% endif %}",
        "m in messages %}{% if ns.x %}{% elif m.id == key %}{% set ns.x = m.n %}",
        "m in messages %}{% if ns.x %}{% set ns.x = 0 %}{% else %}{% set ns.x = m.n %}",
        "m in messages[at:] %}{% if m.id == 'c' %}{% set ns.x = loop.index0 %}",
        "m in messages[at - 9:] %}{% if m.n and loop.index0 < at %}{% set ns.x = loop.index0 %}",
        "m in messages[:at] %}{% if m.id == 'c' %}{% set ns.x = loop.index0 %}",
        "m in messages %}{% if m.id == 'c' and not ns.x %}{% set ns.x = loop.index0 %}",
        "m in messages %}{% if m.id == key %}{{ m.n }}",
        "m in messages %}{% if m.id == key %}{% set ns.x = true %}",
        "m in messages %}{% if m.id == key %}{{ loop.index }}",
        "m in messages %}{% if m.id == key or m.n == 1 %}{{ m.n }}",
        "m in messages %}{% if m.id == ns.key %}{{ m.n }}{% set ns.key = 'c' %}",
        "m in messages %}{% if m.id == ns.key %}{{ m.n }}{{ change(ns) }}",
        "m in messages %}{% if absent is defined and m.id == absent.get('id') %}{{ m.n }}",
        "m in messages %}{% if m.id == 'z' and loop.index0 < absent %}{% set ns.x = 1 %}",
        "m in messages[1:] %}{% if 4 // m.n %}{% set ns.x = loop.index0 %}",
        "m in messages %}{% if m.n == at %}{{ m.id }}",
        "m in messages %}{% if m.id == 'c' %}{% set ns.x = loop.index0 %}{% endif %}{% endfor %}"
        "{% for m in [1] %}{% if messages[ns.x].update(id='d') %}",
    ],
)
def test_shortcuts_change_no_loop_s_meaning(monkeypatch, loop):
    source = (
        "{% macro change(it) %}{% set it.key = 'c' %}{% endmacro %}"
        "{% for outer in messages %}{% set at, key = loop.index0, outer.id %}"
        "{% set ns = namespace(x=0, key=key) %}"
        "{% for " + loop + "{% endif %}{% endfor %}{{ ns.x }};{% endfor %}"
    )

    def text():
        ids = random.Random(0).choices("abcd", k=2 * loops.FEW)
        return Template(source).render([{"id": id, "n": n} for n, id in enumerate(ids)])

    quick = text()
    monkeypatch.setattr(loops.Shortcuts, "visit", lambda *_: None)
    assert quick == text()


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_prints_nothing_is_given_up_in_time_too(monkeypatch, source):
    monkeypatch.setattr(jinja, "PATIENCE", 0.01)
    with pytest.raises(RequestError, match="seconds; send fewer messages"):
        Template(source).render([])


def test_a_template_cannot_multiply_a_request_without_bound(speakers):
    source = "{% for m in messages %}{{ messages[0].content ~ m.content }}{% endfor %}"
    speaker = Speaker(speakers[OSS].vocabulary, source)
    with pytest.raises(RequestError, match="characters; send fewer messages"):
        speaker.text(user("a" * 2**20), *[assistant("b"), user("c")] * 100, tools=())
