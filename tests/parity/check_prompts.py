"""Prompt text and token ids against a real llama-server: `make test-parity`.

The name keeps plain pytest from collecting this file, since llama-server takes minutes to build.
"""

import json
from collections import Counter
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.client import RunFailed
from benchmarks.server import Server
from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.templates.shapes import Shape, declaration
from slotwise.core.messages import Tool
from slotwise.protocols.body import convert
from slotwise.protocols.openai.chat import ChatBody
from tests.support.chats import (
    READ,
    Speaker,
    assistant,
    calling,
    chat_templates,
    result,
    system,
    user,
)
from tests.support.scripted_model import write_scripted

SEARCH = Tool(
    "search",
    "Finds <b>text</b> & says “where”: 検索.",
    {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Don't use a[0] < 1."},
            "mode": {"type": "string", "description": "How.", "enum": ["früh", "spät"]},
            "exact": {"type": "boolean", "description": "Whole words."},
            "in": {"type": "array", "description": "Folders.", "items": {"type": "string"}},
        },
        "required": ["query"],
    },
)
TOOLS = (READ, SEARCH)
ASK = user('Qu\'est-ce que 日本語 dit? 🦙\n\n  if a < b[0]: print("ü")')
TALK = (system("Sei höflich."), user("Привет!"), assistant("Здравствуйте."), ASK)
ARGUMENTS = json.dumps({"path": "données/<a>.txt", "limit": 5}, ensure_ascii=False)
ANSWER = result("call00001", 'línea 1\n  <p a="b">两</p>')
ROUND = (TALK[0], ASK, calling("call00001", arguments=ARGUMENTS), ANSWER)
CALL = calling("call00001")


def body(*messages, tools=(), **fields):
    if tools:
        fields["tools"] = [declaration(tool) for tool in tools]
    return {"messages": [Shape(text_arguments=True).message(m) for m in messages], **fields}


PARTS = [{"type": "text", "text": text} for text in ("Un.", "Deux.")]
HISTORIES = {
    "question": body(ASK),
    "parts": {"messages": [{"role": "user", "content": PARTS}]},
    "conversation": body(*TALK),
    "thinking off": body(*TALK, chat_template_kwargs={"enable_thinking": False}),
    "effort": body(*TALK, reasoning_effort="high"),
    "tools": body(*TALK, tools=TOOLS),
    "round": body(*ROUND, tools=TOOLS),
    "reasoned round": body(ASK, replace(CALL, reasoning="Il faut lire."), ANSWER, tools=TOOLS),
    "spoken round": body(ASK, replace(CALL, content="Je lis."), ANSWER, tools=TOOLS),
    "parallel round": body(
        ASK, calling("call00001", "call00002"), ANSWER, result("call00002"), tools=TOOLS
    ),
    "next turn": body(*ROUND, assistant("Voilà.", "C'est fini."), user(), tools=TOOLS),
}
WITH_TOOLS = {name for name, asked in HISTORIES.items() if "tools" in asked}

REAL_VOCABULARIES = {
    "Qwen3.5-4B": "qwen35",
    "Qwen3-Coder": "qwen35",
    "Qwen-Qwen3-0.6B": "qwen35",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-bpe",
    "google-gemma-4-31B-it": "gemma-4",
    "microsoft-Phi-3.5-mini-instruct": "phi-3",
    "unsloth-mistral-Devstral-Small-2507": "llama-spm",
}

# Where we differ on purpose: for each reason, some histories and the templates that it holds for.
REASONS = {
    "llama-server lists no tools or prints no calls": [
        (WITH_TOOLS, "HuggingFaceTB-SmolLM3-3B llama-cpp-rwkv-world deepseek-ai-DeepSeek-V3.1"),
        (WITH_TOOLS, "microsoft-Phi-3.5-mini-instruct fireworks-ai-llama-3-firefunction-v2"),
        (WITH_TOOLS, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
        (WITH_TOOLS, "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"),
        (WITH_TOOLS - {"tools"}, "LFM2-8B-A1B LFM2.5-Instruct ibm-granite-granite-3.3-2B-Instruct"),
        ({"tools"}, "google-gemma-2-2b-it"),
    ],
    "llama-server drops part of the history": [
        ({"spoken round"}, "Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use MiniMax-M1"),
        ({"spoken round"}, "Mistral-Small-3.2-24B-Instruct-2506 llama-cpp-deepseek-r1"),
        ({"spoken round"}, "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use muse-glimmer"),
        ({"spoken round"}, "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
        ({"spoken round"}, "meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct"),
        ({"spoken round"}, "meta-llama-Llama-3.3-70B-Instruct llm-jp-llm-jp-4.1-8b-thinking"),
        ({"spoken round", "round"}, "mistralai-Mistral-Nemo-Instruct-2407"),
        ({"spoken round", "reasoned round"}, "upstage-Solar-Open-100B"),
        ({"parallel round"}, "GigaChat3.1-10B-A1.8B openai-gpt-oss-120b"),
        ({"next turn"}, "unsloth-mistral-Devstral-Small-2507"),
        ({"next turn", "reasoned round"}, "Apertus-8B-Instruct unsloth-Apriel-1.5"),
    ],
    "llama-server leaves the template's own thinking switch alone": [
        ({"thinking off"}, "ByteDance-Seed-OSS Cohere2MoE muse-spark"),
        ({"thinking off", "effort"}, "Kimi-K3 MiniMax-M3"),
        ({"effort"}, "Apertus-8B-Instruct"),
    ],
    "the template's calls are in no known format": [(WITH_TOOLS, "GigaChat3-10B-A1.8B MiniMax-M3")],
    "the template makes a message of each part": [
        ({"parts"}, "thinkingmachines-Inkling thinkingmachines-Inkling-2-Small"),
    ],
}
DIFFERENT = {
    (name, key): reason
    for reason, groups in REASONS.items()
    for keys, names in groups
    for name in names.split()
    for key in keys
}


def write_empty_model(path, vocabulary_file):
    """A model with a real vocabulary and next to no weights."""
    out = gguf.GGUFWriter(path, "llama")
    fields = gguf.GGUFReader(vocabulary_file).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            out.add_key_value(name, field.contents(), *field.types)
    out.add_block_count(1)
    out.add_context_length(4096)
    out.add_embedding_length(32)
    out.add_feed_forward_length(32)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-6)
    square = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {
        "token_embd": (len(fields["tokenizer.ggml.tokens"].data), 32),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (32,)),
        **{f"blk.0.{name}": (32, 32) for name in square},
    }
    for name, shape in shapes.items():
        out.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@contextmanager
def serving(binary, model, template):
    flags = ["-m", model, "--chat-template-file", template, "-c", "256", "-t", "1", "--no-warmup"]
    server = Server([binary, *flags], {}, model.parent)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def theirs(server, asked):
    """llama-server's text and ids, or None if it refuses."""
    try:
        text = server.call("/apply-template", asked)["prompt"]
    except RunFailed:
        return None
    return text, server.call("/tokenize", {"content": text, "add_special": True})["tokens"]


def ours(chat, asked):
    request = convert(asked, ChatBody).request()
    return chat.render(request), chat.prepare(request, max_tokens=None, n_ctx=2**20)[0].tokens


@pytest.mark.timeout(900)
def test_prompts_are_llama_servers(llama_server, llama_source, tmp_path):
    tally, surprises = Counter(), []
    for name, source in chat_templates(llama_source).items():
        model = tmp_path / f"{REAL_VOCABULARIES.get(name, 'bytes')}.gguf"
        if name not in REAL_VOCABULARIES:
            write_scripted(model, {}, source)
        elif not model.exists():
            write_empty_model(model, llama_source / "models" / f"ggml-vocab-{model.name}")
        chat = Speaker(Vocabulary.load(model), source).chat
        template = llama_source / f"models/templates/{name}.jinja"
        with serving(llama_server, model, template) as server:
            expected = {key: theirs(server, asked) for key, asked in HISTORIES.items()}
        different = set()
        for key, asked in HISTORIES.items():
            prompt = ours(chat, asked)
            if expected[key] is None:
                tally["refused by llama-server"] += 1
            elif prompt == expected[key]:
                tally["identical"] += 1
            else:
                different.add(key)
                tally[DIFFERENT.get((name, key), "unexplained")] += 1
                (tmp_path / f"{name} {key}.ours").write_text(prompt[0], encoding="utf-8")
                (tmp_path / f"{name} {key}.theirs").write_text(expected[key][0], encoding="utf-8")
        tally["templates"] += 1
        tally["templates with no difference"] += not different
        if different != {key for template, key in DIFFERENT if template == name}:
            surprises.append(f"{name}: {sorted(different)}")
    print("", *(f"{count:4} {what}" for what, count in tally.items()), sep="\n")
    assert not surprises, "\n".join([f"both texts are in {tmp_path}", *surprises])
