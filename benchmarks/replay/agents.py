"""Agents made from recordings, and playing them to a server."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from benchmarks.client import Client, Json, Reply, RunFailed
from benchmarks.replay.recordings import Recording, Turn, calls
from benchmarks.workload import message

SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "seed": 1}  # Qwen's advice for code
COMPACT = "The context is nearly full. Summarize the work so far, and call no tool."
SUMMARY_CHARACTERS = 1200


@dataclass(frozen=True)
class Team:
    """Agents that work side by side. An agent's step is a turn, or a team that it waits for."""

    agents: Sequence[Sequence["Turn | Team"]]
    at_once: int

    def turns(self) -> Iterator[Turn]:
        for agent in self.agents:
            for step in agent:
                yield from step.turns() if isinstance(step, Team) else [step]

    def play(self, client: Client, max_tokens: int) -> dict[Turn, Reply]:
        """Whatever the server answers, the recorded history goes on. Tools take no time."""
        replies: dict[Turn, Reply] = {}

        def work(agent: Sequence[Turn | Team]) -> None:
            for step in agent:
                if isinstance(step, Team):
                    replies.update(step.play(client, max_tokens))
                else:
                    replies[step] = client.chat(request(step) | {"max_tokens": max_tokens})

        with ThreadPoolExecutor(self.at_once) as pool:
            list(pool.map(work, self.agents))
        return replies


def request(turn: Turn) -> Json:
    tools = {"tools": turn.tools, "parallel_tool_calls": True} if turn.tools else {}
    thinking = {"chat_template_kwargs": {"enable_thinking": turn.thinking}}
    return {"messages": turn.messages, **tools, **thinking, **SAMPLING}


def delegating(lead: Recording, helpers: Sequence[Recording]) -> list[Turn | Team]:
    """An agent that waits for sub-agents after a third of its turns, and compacts after two."""
    third = max(1, len(lead) // 3)
    team = Team([helper[:third] for helper in helpers], at_once=len(helpers))
    before, after = lead[: 2 * third], lead[2 * third :]
    return [*before[:third], team, *before[third:], *(compacted(before, after) if after else [])]


def compacted(before: Recording, after: Recording) -> Recording:
    """A request for a summary, and then the later turns with that in place of the earlier ones."""
    words = (" ".join(map(str, said(turn.answer))) for turn in before)
    summary = "\n".join(words)[:SUMMARY_CHARACTERS]
    history = after[0].messages
    asking = replace(
        after[0],
        name=f"the summary before {after[0].name}",
        messages=[*history, message("user", COMPACT)],
        answer=message("assistant", summary),
    )
    opening = [*before[0].messages, message("user", f"The work so far:\n{summary}")]
    later = [replace(turn, messages=opening + turn.messages[len(history) :]) for turn in after]
    return [asking, *later]


def said(answer: Json) -> tuple[str, str, list[tuple[str, Json | None]]]:
    reasoning, content = (answer.get(key, "").strip() for key in ("reasoning_content", "content"))
    return reasoning, content, calls(answer)


def heard(reply: Reply) -> Json:
    """A stream's deltas, put together as a message."""
    answer: Json = {"reasoning_content": "", "content": ""}
    functions: dict[int, Json] = {}
    for _, delta in reply.deltas:
        for key in answer:
            answer[key] += delta.get(key) or ""
        for call in delta.get("tool_calls") or []:
            function = functions.setdefault(call["index"], {"name": "", "arguments": ""})
            for key in function:
                function[key] += call["function"].get(key) or ""
    return answer | {"tool_calls": [{"function": function} for function in functions.values()]}


def check_as_recorded(replies: dict[Turn, Reply]) -> None:
    wrong = [turn for turn, reply in replies.items() if said(heard(reply)) != said(turn.answer)]
    if wrong:
        turn = wrong[0]
        raise RunFailed(
            f"{len(wrong)} of {len(replies)} replies are not as recorded, such as {turn.name}: "
            f"{heard(replies[turn])!r} in place of {turn.answer!r}"
        )
