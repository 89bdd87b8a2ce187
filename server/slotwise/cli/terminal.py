"""A conversation at the terminal. Answers go to standard output, all else to standard error."""

import contextlib
import re
import sys

from rich.console import Console

from slotwise.cli.conversation import Conversation, ReplyFailed

HELP = "/clear starts over, Ctrl-C stops a reply and Ctrl-D leaves. A line that ends in \\ goes on."
# A model can print escape sequences, and a terminal would obey them.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

aside = Console(stderr=True, style="dim", highlight=False)


def answer(conversation: Conversation, question: str) -> None:
    """Print one reply as it arrives, with its reasoning dimmed."""
    thinking, last = False, "\n"
    try:
        for part, piece in conversation.ask(question):
            if part == "reasoning_content":
                thinking = True
                aside.out(_plain(piece), end="")
                continue
            if thinking:
                thinking = False
                aside.out("\n")
            last = piece
            print(_plain(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        if thinking:
            aside.out()
        if not last.endswith("\n"):
            print(flush=True)
    if conversation.finish_reason == "length":
        aside.out("[cut off at the token limit]")


def converse(conversation: Conversation) -> int:
    """Answer each line until the input ends. A failed reply leaves the history as it was."""
    interactive, status = sys.stdin.isatty(), 0
    if interactive:
        _enable_line_editing()
        aside.out(HELP)
    while True:
        try:
            match question := _read("\n> " if interactive else ""):
                case "/exit":
                    return status
                case "/clear":
                    conversation.clear()
                case _ if question.strip():
                    answer(conversation, question)
                    if interactive:
                        _show_speed(conversation)
        except EOFError:
            return status
        except ReplyFailed as error:
            print(f"slotwise: {_plain(str(error))}", file=sys.stderr)
            status = 0 if interactive else 1
        except KeyboardInterrupt:
            if not interactive:
                raise


def _read(prompt: str) -> str:
    text = input(prompt).removesuffix("\r")
    while text.endswith("\\"):
        text = f"{text[:-1]}\n{input(prompt and '  ')}".removesuffix("\r")
    return text


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message


def _show_speed(conversation: Conversation) -> None:
    match conversation.timings:
        case {"predicted_n": int(tokens), "predicted_per_second": float(rate)}:
            aside.out(f"[{tokens} tokens, {rate:.1f} tokens/s]")


def _plain(text: str) -> str:
    return CONTROL.sub("\ufffd", text.replace("\r", ""))
