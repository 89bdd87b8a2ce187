"""A template keeps what it can do, and is supplied only with what it lacks."""

import pytest

from slotwise.core.messages import Thinking
from tests.support.chats import Q35, Speaker, assistant, calling, result, user
from tests.support.replies import OFF, Said, Talker, hermes

# Like SmolLM3's: it lists tools and skips a thought, but prints neither past calls nor thoughts.
PARTIAL = """{%- if tools -%}
<|im_start|>system
Our own words on {{ tools | tojson }}. Write <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif -%}
{%- for m in messages -%}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ m.content }}<|im_end|>
{% endfor -%}
{%- if add_generation_prompt -%}
<|im_start|>assistant
{{ '' if enable_thinking | default(true) else '<think>\\n\\n</think>\\n' }}
{%- endif -%}"""


@pytest.fixture(scope="module")
def speaker(speakers):
    return Speaker(speakers[Q35].vocabulary, PARTIAL)


def test_its_own_tool_text_stays(speaker):
    text = speaker.text(user())
    assert (speaker.chat.format.name, "Our own words" in text) == ("hermes", True)
    assert "You can call these tools" not in text


def test_the_next_prompt_holds_the_reply_as_the_model_wrote_it(speaker):
    written = "<think>\nLook first.\n</think>\n" + hermes("read", '{"path": "a"}')
    later = speaker.text(user(), calling("a", reasoning="Look first."), result("a"))
    assert later.startswith(speaker.text(user()) + written + "<|im_end|>")
    assert "Hm" not in speaker.text(user(), assistant("So.", "Hm."), user(), thinking=OFF)


def test_a_thought_is_closed_with_the_whitespace_that_the_model_knows(speaker):
    run = Talker(speaker).start(thinking=Thinking(budget=3)).write("<think>\nab").obey()
    assert run.written == "<think>\nab\n</think>\n"
    assert run.write("391").end().said == Said("ab", "391")


def test_every_forced_closer_is_spelled_as_its_template_spells_it(everywhere):
    def check(speaker):
        thought = speaker.chat.format.reasoning
        text = speaker.text(user(), calling("a", reasoning="Plan X."), result("a"))
        if thought.close in text.partition("Plan X.")[2]:
            assert "Plan X." + thought.closing in text

    everywhere(check)
