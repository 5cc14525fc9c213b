"""Each family's thoughts and calls, however the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinmac.models.text.formats import ANSWER_TOKENS, CallFormat
from twinmac.server.replies import Reply, whole_message
from twinmac.server.requests import ChatRequest
from twinmac.server.tools import Calling

PARAMETERS = {
    "properties": {
        "s": {"$ref": "#/$defs/text"},
        "n": {"type": "integer", "maximum": 9},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "$defs": {"text": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get-time"}},
]
CALLING = Calling(ChatRequest(messages=[{}], tools=TOOLS))

F = '{"name": "f", "arguments": {"s": "7", "n": -1, "o": {"k": [true, null, 0.5]}}}'
G = '{"name": "get-time", "arguments": {}}'
BOTH = [("f", json.loads(F)["arguments"]), ("get-time", {})]
FAMILIES = {
    "lfm2": "<|tool_call_start|>[f(s='7', n=-1, o={\"k\": [True, None, 0.5]}), get-time()]"
    "<|tool_call_end|>",
    "lfm2-json": f"<|tool_call_start|>[{F}, {G}]<|tool_call_end|>",
    "lfm3": "<tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter>\n<parameter=n>\n-1\n"
    '</parameter>\n<parameter=o>\n{"k": [true, null, 0.5]}\n</parameter>\n</function>\n'
    "</tool_call>\n\n<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:f{n:-1,o:{k:[true,null,0.5]},s:<|"|>7<|"|>}<tool_call|>'
    "<|tool_call>call:get-time{}<tool_call|>",
    "mistral": f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]',
    "ministral3": f"[TOOL_CALLS]f[ARGS]{json.dumps(BOTH[0][1])}[TOOL_CALLS]get-time[ARGS]{{}}",
    "granite3": f"<|tool_call|>[{F}, {G}]",
    "phi4": f"<|tool_call|>[{F}, {G}]<|/tool_call|>",
    "phi4-vllm": f"functools[{F}, {G}]",
    "qwen": f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
}


def parted(pieces, ending="", wraps=False):
    """The thinking, the content and the calls."""
    reply = Reply(CALLING, ending, wraps)
    deltas = [it for piece in pieces for it in reply.feed(piece, False)] + reply.feed("", True)
    message = whole_message(deltas)
    calls = [it["function"] for it in message.get("tool_calls", ())]
    calls = [(it["name"], json.loads(it["arguments"])) for it in calls]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize("text", FAMILIES.values(), ids=list(FAMILIES))
def test_each_familys_calls_are_read(text):
    assert parted([text]) == (None, None, BOTH)
    assert parted(f"Wait.{text} Done.") == (None, "Wait.Done.", BOTH)


@pytest.mark.parametrize("text", FAMILIES.values(), ids=list(FAMILIES))
def test_a_call_that_is_cut_short_or_names_no_tool_is_content(text):
    unknown = text.replace("f", "x").replace("xunc", "func").replace("get-", "")
    for spoilt in (unknown, *(text[:end] for end in range(text.index("0.5")))):
        assert parted([spoilt]) == (None, spoilt, [])


@pytest.mark.parametrize(
    "text",
    [
        "<|tool_call_start|>[f(s=open('x').read())]<|tool_call_end|>",
        "<|tool_call_start|>[f(s='a' + 'b')]<|tool_call_end|>",
        "<|tool_call_start|>[f(1)]<|tool_call_end|>",
        "<|tool_call_start|>[f(n=1e999)]<|tool_call_end|>",
        "<|tool_call>call:f{s:Oslo}<tool_call|>",
        "[TOOL_CALLS]f[ARGS][1]",
        '{"name": "f", "id": 3}',
        f"{G} is a call.",
        f"<tool_call>{G}, or not</tool_call>",
        pytest.param("<|tool_call>call:f{s:" + "[" * 50_000, id="deep"),
        pytest.param("[TOOL_CALLS]" + "[" * 50_000, id="deep-json"),
        pytest.param('<|tool_call_start|>[f(s="' + "a'a" * 20_000, id="open-string"),
    ],
)
def test_what_only_looks_like_a_call_is_content(text):
    assert parted([text]) == (None, text, [])


def test_a_call_is_sent_as_soon_as_it_is_closed():
    assert Reply(CALLING, "").feed(FAMILIES["lfm2"], False)[0]["tool_calls"]


@pytest.mark.parametrize("unit", ["<tool_call>", '</tool_call>"'])
def test_an_answer_full_of_marks_is_read_a_bounded_number_of_times(unit, monkeypatch):
    readings = []
    monkeypatch.setattr(CallFormat, "read", lambda *_: readings.append(0) or ([], 0))
    text = "<tool_call>" + unit * 5000
    assert parted([text]) == (None, text, [])
    assert len(readings) <= 4096


STRINGS = st.lists(
    st.sampled_from([*sorted(ANSWER_TOKENS - {'<|"|>'}), *"'\"\\\n\0 a1,)}é🙂\U000e0001"]),
    max_size=8,
).map("".join)


@given(STRINGS)
def test_a_string_may_hold_anything(value):
    for text in (
        f"<|tool_call_start|>[f(s={value!r})]<|tool_call_end|>",
        f"<|tool_call_start|>[f(s={json.dumps(value)})]<|tool_call_end|>",
        f'<|tool_call>call:f{{s:<|"|>{value}<|"|>}}<tool_call|>',
        f"<tool_call><function=f><parameter=s>\n{value}\n</parameter></function></tool_call>",
        f"[TOOL_CALLS]f[ARGS]{json.dumps({'s': value})}",
    ):
        assert parted(text) == (None, None, [("f", {"s": value})])


def test_a_python_string_may_be_unescaped():
    text = "<|tool_call_start|>[f(s='it's\nC:\\dir')]<|tool_call_end|>"
    assert parted([text])[2] == [("f", {"s": "it's\nC:\\dir"})]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "[1]", "[1]"),
        ("n", "20", 20),
        ("maybe", "1", "1"),
        ("maybe", "null", None),
        ("other", "true", True),
        ("other", "NaN", "NaN"),
        ("other", '"a"', '"a"'),
    ],
)
def test_the_schema_gives_an_xml_argument_its_type(key, text, value):
    call = f"<tool_call><function=f><parameter={key}>{text}</parameter></function>"
    assert parted([call])[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    ("start", "end"),
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")],
)
def test_thinking_is_opened_by_the_answer_or_by_the_prompt(start, end):
    rest = f"Use {FAMILIES['qwen']}?{end}\nYes.{FAMILIES['gemma4']}"
    expected = f"Use {FAMILIES['qwen']}?", "Yes.", BOTH
    assert parted(start + rest) == parted(rest, f"model\n{start}") == expected
    assert parted("Yes.", start + end) == (None, "Yes.", [])


def test_only_granites_tags_round_an_answer_are_dropped():
    answer = "<response>Yes.</response>"
    assert parted(f"<think>Hm</think>{answer}", wraps=True) == ("Hm", "Yes.", [])
    assert parted(f"<think>Hm</think>{answer}")[1] == parted(answer, wraps=True)[1] == answer


PIECES = [*FAMILIES.values(), *sorted(ANSWER_TOKENS), G, "<response>", "</response>", "thought"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(PIECES) | st.sampled_from(' \n[{"<a'), max_size=6).map("".join),
    st.sets(st.integers(0, 300)),
    st.sampled_from(["", "<think>"]),
)
def test_any_cutting_of_a_stream_gives_the_same_message(text, cuts, ending):
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert (
        parted(pieces, ending, True) == parted(text, ending, True) == parted([text], ending, True)
    )
