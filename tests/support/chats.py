"""Short ways to write a history, and to load a `ChatFrontend` for any template."""

import json

import gguf

from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.frontend import ChatFrontend
from slotwise.core.messages import ChatRequest, Message, Tool, ToolCall
from slotwise.core.settings import Settings
from tests.support.byte_vocabulary import ByteVocabulary
from tests.support.scripted_model import CONTROL, ENDS, MARKER

NOT_CHAT = ("tts", "ASR", "translategemma")
Q35, QC, NEM = "Qwen3.5-4B", "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
GLM, OSS = "GLM-4.7-Flash", "openai-gpt-oss-120b"
READ = Tool(
    "read",
    "Reads a file.",
    {
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Where it is."},
            "limit": {"type": "integer", "description": "How many lines."},
        },
        "required": ["path"],
    },
)


def system(text):
    return Message("system", text)


def user(text="Go on."):
    return Message("user", text)


def assistant(text, reasoning=""):
    return Message("assistant", text, reasoning)


def calling(*paths, text="", reasoning="", arguments=None):
    """A turn that reads each path. The id of a call is its path."""
    calls = (
        ToolCall(path, "read", json.dumps({"path": path}) if arguments is None else arguments)
        for path in paths
    )
    return Message("assistant", text, reasoning, tuple(calls))


def result(path, text="ok"):
    return Message("tool", text, call_id=path)


ROUND = (user(), calling("a"), result("a"))


def request(*messages, tools=(READ,), **fields):
    return ChatRequest(messages, tools, **fields)


def chat_templates(llama_source):
    """Every chat template in llama.cpp's tree, by name."""
    paths = sorted((llama_source / "models" / "templates").glob("*.jinja"))
    return {
        path.stem: path.read_text(encoding="utf-8")
        for path in paths
        if not any(word in path.stem for word in NOT_CHAT)
    }


def vocabulary_for(template, path):
    """A vocabulary of single bytes and the special tokens that the template spells."""
    end = next((token for token in ENDS if token in template), "</s>")
    markers = dict.fromkeys(MARKER.findall(template))
    control = [
        t for t in dict.fromkeys([end, "<s>", *CONTROL.findall(template)]) if t not in markers
    ]
    control += ["<|flush|>"] * ("<|calls|>" in template)  # how llama.cpp knows Solar's tokens
    tokens = ByteVocabulary()
    tokens.add(control, gguf.TokenType.CONTROL)
    tokens.add(markers, gguf.TokenType.USER_DEFINED)
    tokens.add_word(b"\xff\xff")
    out = gguf.GGUFWriter(path, "llama")
    tokens.write(out, bos="<s>", eos=end)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return Vocabulary.load(path)


class Speaker:
    """A `ChatFrontend` with its vocabulary."""

    def __init__(self, vocabulary, template, **settings):
        self.vocabulary = vocabulary
        self.chat = ChatFrontend(
            vocabulary, {"tokenizer.chat_template": template}, Settings(**settings)
        )

    def text(self, *messages, **fields):
        return self.chat.render(request(*messages, **fields))

    def prepare(self, *messages, max_tokens=None, n_ctx=2**20, salt=None, **fields):
        asked = request(*messages, **fields)
        return self.chat.prepare(asked, max_tokens=max_tokens, n_ctx=n_ctx, salt=salt)

    def prompt(self, *messages, **fields):
        return self.prepare(*messages, **fields)[0]

    def spell(self, tokens):
        return b"".join(map(self.vocabulary.piece, tokens)).decode()
