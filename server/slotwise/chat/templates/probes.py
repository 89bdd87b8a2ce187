"""Small histories whose texts are numbered marks, which show what a template does with each."""

import json

from slotwise.core.messages import Message, Tool, ToolCall

_PROPERTIES = {"key": {"type": "string", "description": "A key."}}
TOOL = Tool("probe", "Probes.", {"type": "object", "properties": _PROPERTIES, "required": ["key"]})


def sketch(outline: str) -> list[Message]:
    """A history from one word for each message, such as "user thought+call result answer".

    Message 1 has the text `mark10` and the reasoning `thought1`, and its calls have the arguments
    `value10`, `value11`. A `named-call` has a mark for its name, and a `stray-result` a wrong id.
    """
    messages = []
    unanswered: list[str] = []
    for place, word in enumerate(outline.split()):
        text = f"mark{place}0"
        if word in ("system", "user"):
            messages.append(Message("system" if word == "system" else "user", text))
        elif word in ("result", "stray-result"):
            call_id = unanswered.pop(0) if word == "result" and unanswered else "unknown"
            messages.append(Message("tool", text, call_id=call_id))
        else:
            name = f"value{place}9" if word == "named-call" else TOOL.name
            calls = tuple(
                ToolCall(f"id{place}{n}", name, json.dumps({"key": f"value{place}{n}"}))
                for n in range(word.count("call"))
            )
            unanswered += [call.id for call in calls]
            reasoning = f"thought{place}" if "thought" in word else ""
            answer = text if "answer" in word else ""
            messages.append(Message("assistant", answer, reasoning, calls))
    return messages
