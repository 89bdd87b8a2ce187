"""What agents put in a history beside plain messages and calls."""

import pytest

from slotwise.core.errors import RequestError
from slotwise.core.messages import Thinking
from slotwise.protocols.anthropic.request import MessagesBody
from slotwise.protocols.body import convert, decode
from slotwise.protocols.openai.chat import ChatBody
from slotwise.protocols.responses.request import ResponsesBody
from slotwise.protocols.responses.store import ResponseStore

USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Yes?"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}


def messages(*history, **fields):
    return convert({"messages": history, **fields}, MessagesBody).request()


def responses(*history, **fields):
    return convert({"input": history, **fields}, ResponsesBody).read(ResponseStore(), "").request


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, **fields}


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


def deferred(request):
    return {tool.name: tool.deferred for tool in request.tools}


@pytest.mark.parametrize(
    ("thinking", "enabled", "budget"),
    [
        (None, False, None),
        ({"type": "adaptive"}, None, None),
        ({"type": "enabled", "budget_tokens": 9}, True, 9),
        ({"type": "disabled"}, False, None),
    ],
)
def test_on_messages_an_effort_is_only_a_default(thinking, enabled, budget):
    request = messages(USER, thinking=thinking, output_config={"effort": "high"})
    assert request.thinking == Thinking(enabled, None, budget, "deepseek", default_effort="high")


def test_a_deferred_tool_is_defined_once_where_it_is_first_referred_to():
    reference = {"type": "tool_reference", "tool_name": "tide"}
    result = {"role": "user", "content": [{"type": "tool_result", "content": [reference]}]}
    tools = [{"name": "tide", "input_schema": SCHEMA, "defer_loading": True}, {"name": "search"}]
    request = messages(USER, ANSWER, result, ANSWER, result, tools=tools)
    assert deferred(request) == {"tide": True, "search": False}
    assert ['"port"' in message.content for message in request.messages[2::2]] == [True, False]


def test_deferred_tools_are_listed_where_no_search_could_find_them():
    hosted = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}
    tools = [{"name": "tide", "defer_loading": True}, hosted]
    assert deferred(messages(USER, tools=tools)) == {"tide": False}
    tools = [function("tide", defer_loading=True), {"type": "tool_search"}]
    assert deferred(responses(USER, tools=tools)) == {"tide": False}


def test_an_update_changes_the_tools_and_tells_the_model():
    tools, late = [function("a"), function("b")], {"definition": function("c")}
    kept = {"reference": {"type": "function", "name": "a"}}
    request = responses(USER, ANSWER, update(replace=[kept, late]), tools=tools)
    assert deferred(request) == {"a": False, "b": False, "c": True}  # listed as before
    forced = responses(
        USER, ANSWER, update(replace=[kept, late]), tools=tools, tool_choice="required"
    )
    assert deferred(forced) == {"a": False, "c": True}
    told = request.messages[-1].content
    assert '"name": "c"' in told and "no longer call the tool b" in told


def test_short_references_cannot_unfold_into_endless_text():
    group = {"type": "namespace", "name": "n", "tools": [function(f"f{i}") for i in range(1000)]}
    removal = update(remove=[{"type": "namespace", "name": "n"}] * 1000)
    with pytest.raises(RequestError, match="loads or removes them over"):
        responses(USER, removal, tools=[group])


def test_a_message_between_agents_reaches_the_model():
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count the ships."},
    ]
    [message] = responses({"type": "agent_message", "author": "root", "content": parts}).messages
    assert message.content == "Message from root to you:\nTask:\nCount the ships."


def test_a_compaction_block_reaches_the_model():
    block = {"type": "compaction", "content": "We counted ships."}
    summary, _ = messages({"role": "assistant", "content": [block]}, USER).messages
    assert summary.role == "user" and summary.content.endswith("We counted ships.")


def test_an_unknown_item_is_shown_as_data_and_logged_once(notices):
    item = {"type": "postcard", "words": "Wish you were here", "signature": "c2VjcmV0"}
    wrapped = {"role": "user", "content": [item]}
    chat = convert({"messages": [wrapped]}, ChatBody).request()
    for request in (responses(item), responses(wrapped), messages(wrapped), chat):
        assert request.messages[0].content == '[postcard] {"words": "Wish you were here"}'
    assert notices.text.count("'postcard'") == 1


def test_an_unknown_field_of_a_message_is_logged(notices):
    decode(b'{"messages": [{"role": "user", "images": ["AAAA"], "annotations": []}]}', ChatBody)
    assert "'messages.images' has no effect" in notices.text and "annotations" not in notices.text


def test_a_call_that_is_sent_back_as_it_was_streamed_draws_no_warning(notices):
    call = b'{"index": 0, "id": "a", "type": "function", "function": {"name": "f"}}'
    decode(b'{"messages": [{"role": "assistant", "tool_calls": [%s]}]}' % call, ChatBody)
    assert not notices.text


@pytest.mark.parametrize("strict", [None, True])
def test_a_schema_is_strict_only_where_it_says_so(strict):
    named = {"name": "answer", "schema": SCHEMA, "strict": strict}
    format = {"type": "json_schema", "json_schema": named}
    chat = convert({"messages": [USER], "response_format": format}, ChatBody).request()
    response = responses(USER, text={"format": {"type": "json_schema", **named}})
    assert chat.constraint.strict == response.constraint.strict == bool(strict)
