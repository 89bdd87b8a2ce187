"""Tools as ordinary text, for templates that list none or print no calls."""

from collections.abc import Sequence

from slotwise.chat.families.frames import Calls
from slotwise.chat.families.writer import plain_json, write_calls
from slotwise.chat.templates.repairs import Messages, joined, result_as_text
from slotwise.chat.templates.shapes import declaration
from slotwise.core.messages import Message, Tool, ToolCall

INSTRUCTIONS = """\
You can call these tools:

{tools}

To call one, write its name and arguments in exactly this form:

{example}

Then stop and wait for the result. If no tool is needed, answer in plain words."""

EXAMPLE = ToolCall("call_1", "tool_name", '{"parameter": "value"}')


def with_tool_list(messages: Messages, tools: Sequence[Tool], style: Calls) -> Messages:
    """Ends the system prompt with the tools, and with how to call them."""
    listed = "\n".join(plain_json(declaration(tool)["function"]) for tool in tools)
    text = INSTRUCTIONS.format(tools=listed, example=write_calls(style, [EXAMPLE]))
    if messages and messages[0].role == "system":
        return [Message("system", joined(messages[0].content, text)), *messages[1:]]
    return [Message("system", text), *messages]


def calls_as_text(messages: Messages, style: Calls) -> Messages:
    def as_text(message: Message) -> Message:
        text = joined(message.content, write_calls(style, message.calls))
        return Message(message.role, text, message.reasoning)

    return [as_text(message) if message.calls else message for message in messages]


def results_as_text(messages: Messages) -> Messages:
    """The results of one turn's calls become one user message."""
    written: list[Message] = []
    for at, message in enumerate(messages):
        if message.role != "tool":
            written.append(message)
        elif at and messages[at - 1].role == "tool":
            text = f"{written[-1].content}\n{result_as_text(message).content}"
            written[-1] = Message("user", text)
        else:
            written.append(result_as_text(message))
    return written
