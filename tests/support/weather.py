"""A scripted model that reasons and calls tools, and SDK clients that check all that it sends."""

import anthropic
import openai

KEY, OTHER_KEY = "first-key", "second-key"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PATCH = 'put "é" \\ here\n  and 🦙'


def call(name, **arguments):
    """A call as Qwen3.5 writes it."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def after_user(text):
    return f"{text}<|im_end|>\n<|im_start|>assistant\n<think>\n"


def after_tool(text):
    return after_user(f"{text}\n</tool_response>")


def says(thought, answer):
    return f"{thought}\n</think>\n\n{answer}<|im_end|>"


# The model sees 64 tokens, so the two cities differ in length to tell where each call ends.
_CALLS = f"{call('weather', city='Oslo')}\n{call('weather', city='Zürich')}"
SCRIPT = {
    after_user("Weather?"): says("Two cities.", f"Looking.\n\n{_CALLS}"),
    after_tool("sunny"): says("Both known.", "Rain, then sun."),
    after_user("Hello"): says("A greeting.", "Hi there. Bye."),
    "Hello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n": "Hi.<|im_end|>",
    after_user("Goal?"): says("Ask.", call("goals__get", city="Rome")),
    after_user("Search!"): says("Find.", call("tool_search", city="Rome")),
    after_user("Patch!"): says("Edit.", call("patch", input=PATCH)),
    "undo 1": "\n</parameter>\n</function>\n</tool_call><|im_end|>",
    after_user("Where?"): says("JSON.", '{"city":"Lima"}'),
}


def openai_client(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.url}/v1", **_options(openai, key))


def anthropic_client(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, **_options(anthropic, key))


def _options(sdk, key):
    return {
        "api_key": key,
        "max_retries": 0,
        "http_client": sdk.DefaultHttpxClient(trust_env=False),
        # Without this, an SDK builds its types from whatever arrives.
        "_strict_response_validation": True,
    }
