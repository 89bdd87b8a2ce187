"""The reply formats of the model families, in the order in which detection tries them."""

from slotwise.chat.families.frames import THINK, Calls, Format, Frame, Hole, Span, Syntax, Tags

NAME, ARGUMENTS, WORD, REST, KIND, SURE, ID = Hole


_ENVELOPE: Frame = ('{"name": "', NAME, '", "arguments": ', ARGUMENTS, "}")
_WITH_ID: Frame = (*_ENVELOPE[:-1], ID, "}")


def _listed(opener: str, closer: str = "", frame: Frame = _ENVELOPE) -> Calls:
    """Calls as the items of a JSON list."""
    return Calls((frame,), before=(opener, SURE, "\n[\n"), between=",\n", after=f"\n]\n{closer}")


def _section(tag: str, call: Frame, syntax: Syntax | Tags = "json") -> Calls:
    """Calls on lines of their own, inside one pair of tags."""
    return Calls((call,), syntax, (f"<{tag}>", SURE, "\n"), "\n", f"\n</{tag}>")


def _xml(wrapper: str, pad: str) -> Calls:
    call: Frame = ("<function=", NAME, ">", ARGUMENTS, f"</function>\n</{wrapper}>")
    tags = Tags("<parameter=", (">",), "</parameter>", pad)
    return Calls(((f"<{wrapper}>", SURE, "\n", *call), call), tags)


def _glm(tag: str = "{}", *, section: bool = False, after_name: Frame = ()) -> Calls:
    call, key, value, calls = map(tag.format, ("tool_call", "arg_key", "arg_value", "tool_calls"))
    tags = Tags(f"<{key}>", (f"</{key}>\n<{value}>",), f"</{value}>", inline=True)
    rest: Frame = (NAME, *after_name, ARGUMENTS, f"</{call}>")
    if not section:
        return Calls(((f"<{call}>", SURE, *rest),), tags)
    return _section(calls, (f"<{call}>", *rest), tags)


def _invoke(section: str, prefix: str = "", middle: Frame = ('">',)) -> Calls:
    call: Frame = (f'<{prefix}invoke name="', NAME, '">', ARGUMENTS, f"</{prefix}invoke>")
    tags = Tags(f'<{prefix}parameter name="', middle, f"</{prefix}parameter>", string_kind="true")
    return _section(section, call, tags)


def _deepseek(*call: str | Hole) -> Calls:
    return Calls(
        (("<｜tool▁call▁begin｜>", *call, "<｜tool▁call▁end｜>"),),
        before=("<｜tool▁calls▁begin｜>", SURE),
        between="\n",
        after="<｜tool▁calls▁end｜>",
    )


_HERMES = Calls((("<tool_call>", SURE, "\n", *_ENVELOPE, "\n</tool_call>"),))
_DSML_MIDDLE: Frame = ('" string="', KIND, '">')
_COHERE = _listed(
    "<|START_ACTION|>",
    "<|END_ACTION|>",
    ('{"tool_call_id": "', WORD, '", "tool_name": "', NAME, '", "parameters": ', ARGUMENTS, "}"),
)
_COHERE_THINKING = Span("<|START_THINKING|>", "<|END_THINKING|>")
_LLAMA_CALLS: tuple[Frame, ...] = tuple(
    (joint + start, '"name": "', NAME, '", "parameters": ', ARGUMENTS, "}")
    for joint in ("", ";\n")  # a further call may follow a semicolon
    for start in ("{", '{"type": "function", ')
)
_HARMONY_MARKS = (" <|constrain|>", " <|constrain|> ", "<|constrain|>", " ")
# The content type, which the model puts before or after the recipient, or leaves out.
_HARMONY_TYPE = (*(mark + word for word in ("json", "code") for mark in _HARMONY_MARKS), " ", "")
_HARMONY_BODY: Frame = (_HARMONY_TYPE, "<|message|>", ARGUMENTS)
_HARMONY_CALLS: tuple[Frame, ...] = (
    ("<|channel|>commentary to=functions.", SURE, NAME, *_HARMONY_BODY),
    (" to=functions.", SURE, NAME, "<|channel|>", WORD, *_HARMONY_BODY),
    ("<|channel|>", WORD, _HARMONY_TYPE, " to=functions.", SURE, NAME, *_HARMONY_BODY),
    ("<|channel|>", WORD, _HARMONY_TYPE, " to=", NAME, SURE, *_HARMONY_BODY),
)
_KIMI_K2_CALL: Frame = (
    *("<|tool_call_begin|>\nfunctions.", NAME, ":", WORD),
    *("\n<|tool_call_argument_begin|>\n", ARGUMENTS, "\n<|tool_call_end|>"),
)
_KIMI_K3_HEAD: Frame = ('<|open|>call tool="', NAME, '" index="', WORD, '"<|sep|>')
_SOLAR_HEAD: Frame = ("<|tool_call:begin|>", WORD, "<|tool_call:name|>", NAME, "<|tool_call:args|>")
_MUSE_CALL: Frame = (
    *(" to=", NAME, "<|message|>", SURE, "<atem:function_calls>\n"),
    *('<atem:invoke name="', NAME, '">', ARGUMENTS, "</atem:invoke>\n</atem:function_calls>"),
)
_INKLING_JSON: Frame = ('{"name":"', NAME, '","args":', ARGUMENTS, "}")

_TABLE = (
    Format("qwen-xml", _xml("tool_call", "\n"), hint="<tool_call>\n<function="),
    Format("hermes", _HERMES, hint='<tool_call>\n{"name"'),
    Format("glm", _glm()),
    Format(
        "harmony",
        Calls(_HARMONY_CALLS),
        Span(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            variants=(("<|channel|>analysis", REST, "<|message|>"),),
        ),
        Span(
            "<|channel|>final<|message|>",
            "<|end|>",
            variants=(("<|channel|>", REST, "<|message|>"), (" to=", REST, "<|message|>")),
        ),
        resume="<|start|>assistant",
        fillers=(("<|channel|>", WORD, "<|end|>"),),
    ),
    Format("deepseek-v3", _deepseek(NAME, "<｜tool▁sep｜>", ARGUMENTS)),
    Format(
        "deepseek-r1",
        _deepseek("function<｜tool▁sep｜>", NAME, "\n```json\n", ARGUMENTS, "\n```"),
        hint="<｜tool▁calls▁begin｜>",
    ),
    Format("deepseek-v3.2", _invoke("｜DSML｜function_calls", "｜DSML｜", _DSML_MIDDLE)),
    Format("deepseek-v4", _invoke("｜DSML｜tool_calls", "｜DSML｜", _DSML_MIDDLE)),
    Format("mistral", Calls((("[TOOL_CALLS]", SURE, NAME, "[ARGS]", ARGUMENTS),))),
    Format(
        "mistral-ids",
        Calls((("[TOOL_CALLS]", SURE, NAME, "[CALL_ID]", WORD, "[ARGS]", ARGUMENTS),)),
    ),
    Format("mistral-nemo", _listed("[TOOL_CALLS]", frame=_WITH_ID)),
    Format(
        "gemma-4",
        Calls((("<|tool_call>", SURE, "call:", NAME, ARGUMENTS, "<tool_call|>"),), "gemma"),
        Span("<|channel>thought", "<channel|>"),
    ),
    Format(
        "kimi-k2",
        Calls(
            (_KIMI_K2_CALL,),
            before=("<|tool_calls_section_begin|>", SURE, "\n"),
            between="\n",
            after="\n<|tool_calls_section_end|>",
        ),
    ),
    Format(
        "kimi-k3",
        Calls(
            ((*_KIMI_K3_HEAD, ARGUMENTS, "<|close|>call<|sep|>"),),
            Tags(
                '<|open|>argument key="',
                ('" type="', KIND, '"<|sep|>'),
                "<|close|>argument<|sep|>",
                inline=True,
                string_kind="string",
            ),
            before=("<|open|>tools<|sep|>", SURE),
            between="",
            after="<|close|>tools<|sep|>",
        ),
        Span("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        Span("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        fillers=(
            ("<|close|>message<|sep|>",),
            ("<|open|>response<|sep|><|close|>response<|sep|>",),
        ),
    ),
    Format("minimax-m1", _section("tool_calls", _ENVELOPE)),
    Format("minimax-m2", _invoke("minimax:tool_call")),
    Format("seed-oss", _xml("seed:tool_call", ""), Span("<seed:think>", "</seed:think>")),
    Format("k2-horizon", _glm("ifm|{}", section=True), Span("<ifm|think>", "</ifm|think>")),
    Format(
        "hunyuan-3",
        _glm("{}:opensource", section=True, after_name=("<tool_sep:opensource>",)),
        Span("<think:opensource>", "</think:opensource>"),
    ),
    Format(
        "minicpm-5",
        Calls(
            (('<function name="', SURE, NAME, '">', ARGUMENTS, "</function>"),),
            Tags('<param name="', ('">',), "</param>", inline=True, wrapper=("<![CDATA[", "]]>")),
        ),
    ),
    Format(
        "lfm-2",
        Calls(
            ((NAME, ARGUMENTS),),
            "python",
            before=("<|tool_call_start|>", SURE, "["),
            between=", ",
            after="]<|tool_call_end|>",
        ),
        hint="List of tools: ",
    ),
    Format(
        "apriel",
        _listed("<tool_calls>", "</tool_calls>", _WITH_ID),
        Span("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        Span(close="[END FINAL RESPONSE]"),
    ),
    Format("nemotron-2", _listed("<TOOLCALL>", "</TOOLCALL>")),
    Format(
        "apertus",
        _listed("<|tools_prefix|>", frame=('{"', NAME, '": ', ARGUMENTS, "}")),
        Span("<|inner_prefix|>", "<|inner_suffix|>"),
        fillers=(("<|tools_suffix|>",),),  # which may be an end token
    ),
    Format(
        "command-r7b", _COHERE, _COHERE_THINKING, Span("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    ),
    Format("cohere-2", _COHERE, _COHERE_THINKING, Span("<|START_TEXT|>", "<|END_TEXT|>")),
    Format(
        "command-r",
        Calls(
            (('{"tool_name": "', NAME, '", "parameters": ', ARGUMENTS, "}"),),
            before=("Action:\n```json\n[", SURE, "\n"),
            between=",\n",
            after="\n]\n```",
        ),
    ),
    Format(
        "granite-3",
        _listed("<|tool_call|>"),
        text=Span(close="</response>"),
        fillers=(("<response>",),),
        hint="respond only with <|tool_call|>",
    ),
    Format("gigachat-3.1", Calls((("<|function_call|>", SURE, *_ENVELOPE),))),
    Format("functionary-3.1", Calls((("<function=", SURE, NAME, ">", ARGUMENTS, "</function>"),))),
    Format(
        "functionary-3.2",
        Calls(((">>>", NAME, SURE, "\n", ARGUMENTS), (NAME, SURE, "\n", ARGUMENTS))),
        text=Span("all\n"),
    ),
    Format("firefunction", _listed("functools"), hint="functools["),
    Format(
        "solar",
        Calls(
            ((*_SOLAR_HEAD, ARGUMENTS, "<|tool_call:end|>"),),
            before=("<|tool_calls|>", SURE),
            between="",
        ),
        Span("<|think|>", "<|end|>"),
        Span("<|content|>", "<|end|>"),
        resume="<|begin|>assistant",
    ),
    Format(
        "muse",
        Calls((_MUSE_CALL,), Tags('<atem:parameter name="', ('">',), "</atem:parameter>")),
        Span(" to=self<|message|>", "<|eom|>"),
        Span(" to=user<|message|>", "<|eom|>", variants=((" to=", WORD, "<|message|>"),)),
        resume="<|start|>assistant",
    ),
    Format(
        "inkling",
        Calls(((NAME, "<|content_invoke_tool_json|>", SURE, *_INKLING_JSON),)),
        Span("<|content_thinking|>", "<|end_message|>"),
        Span("<|content_text|>", "<|end_message|>"),
        resume="<|message_model|>",
        fillers=(("<|content_text|><|end_message|>",),),
    ),
    # Last, because other formats hold an object like this one too.
    Format("llama-3", Calls(_LLAMA_CALLS), fillers=(("<|python_tag|>",),)),
    Format("generic", _HERMES, generic=True),
)

FORMATS = {format.name: format for format in _TABLE}

# Reasoning markers that come with no call format of their own.
REASONING_TAGS = (Span("[THINK]", "[/THINK]"), Span("<mm:think>", "</mm:think>"), THINK)
