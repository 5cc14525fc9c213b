import json
from dataclasses import make_dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, pre_tokenizers

from tests.marked_text import text_with
from tests.models import cases
from tests.random_checkpoint import write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.checkpoint.text_files import read_text_spec
from twinmac.models.settings import Settings
from twinmac.models.text import Text, TextSpec, chat_template
from twinmac.runtime.chat import Conversation
from twinmac.runtime.model import Model

RECORDED = json.loads((cases.RECORDED / "texts.json").read_text())
HELLO = [{"role": "user", "content": "Hello"}]
BROKEN = "\N{REPLACEMENT CHARACTER}"


@pytest.fixture(scope="module", params=["plain", "sentencepiece"])
def text(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    cases.TEXTS[request.param](folder)
    return Text(read_text_spec([folder], Settings.read(folder / "config.json"), 300))


@pytest.fixture
def spec(tmp_path):
    return open_checkpoint(write_checkpoint(tmp_path)).text


@pytest.mark.parametrize("case", cases.TEXTS)
def test_tokens_and_stopping_match_transformers(tmp_path, case):
    cases.TEXTS[case](tmp_path)
    spec = open_checkpoint(tmp_path).text
    assert TextSpec.from_json(spec.to_json()) == spec
    text = Text(spec)
    prompts = [text.encode(prompt) for prompt in cases.PROMPTS]
    recorded = RECORDED[case]
    assert prompts == recorded["prompts"]
    assert [text.decode(ids) for ids in prompts] == recorded["decoded"]
    assert text.encode_chat(cases.CHAT) == recorded["chat"]
    assert text.stop_ids == {*recorded["stop_ids"], recorded["eos_token_id"]}


@pytest.mark.parametrize("case", cases.CHATS)
def test_a_chat_renders_as_in_transformers(tmp_path, case):
    text = Text(open_checkpoint(cases.write_for_chats(tmp_path)).text)
    assert text.encode_chat(**cases.CHATS[case]) == RECORDED["chats"][case]
    if case.startswith("continued"):
        assert (
            text.encode_chat(**cases.CHATS[case] | {"continues": None}) == RECORDED["chats"][case]
        )


def test_the_file_decides_ordinary_text_where_transformers_would_not(tmp_path):
    """GPT-2's class has no rule that splits off digits. SmolLM2's file has one."""
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    cases.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    own = Tokenizer.from_file(str(path))
    apart = pre_tokenizers.Split("h", "isolated")
    own.pre_tokenizer = pre_tokenizers.Sequence([apart, own.pre_tokenizer])
    own.save(str(path))
    assert Text(open_checkpoint(tmp_path).text).encode("a the") == own.encode("a the").ids


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ ':' + m.content }}{% endfor %}",
        "{% for m in messages %}:{{ m.content if m.content is string }}{% endfor %}",
        "{% for m in messages %}:{{ m.content }}{% endfor %}",
    ],
)
def test_parts_are_joined_for_a_template_that_would_lose_them(spec, template):
    text = Text(replace(spec, chat_template=template))
    parts = [{"type": "text", "text": "a\nb"}, {"type": "text", "text": "c"}]
    assert text.decode(text.encode_chat([{"role": "user", "content": parts}])) == ":a\nb\nc"


def test_a_message_may_be_a_client_librarys_object(spec):
    message = make_dataclass("Message", ["role", "content", "tool_calls"])("user", "Hello", None)
    assert Text(spec).encode_chat([message]) == Text(spec).encode_chat(HELLO)


def test_a_part_that_is_no_text_is_refused(spec):
    with pytest.raises(TwinmacError, match="part of type image_url"):
        Text(spec).encode_chat([{"role": "user", "content": [{"type": "image_url"}]}])


@pytest.mark.parametrize(
    ("template", "eos_token", "stop_ids"),
    [
        (None, "<|turn|>", (2, 7)),
        ("{% for m in messages %}{{ m.content }}\n<|turn|>{% endfor %}", "<|end|>", (1, 2, 7)),
        ("{% for m in messages %}<|turn|>{{ m.content }}.{% endfor %}", "<|end|>", (1, 7)),
    ],
)
def test_whatever_ends_a_turn_stops_an_answer(tmp_path, template, eos_token, stop_ids):
    write_checkpoint(tmp_path, chat_template=template, eos_token_id=7)
    cases.edit_json(tmp_path / "tokenizer_config.json", eos_token=eos_token)
    assert open_checkpoint(tmp_path).text.stop_ids == stop_ids


def test_the_token_that_asks_for_a_calls_result_stops_an_answer(spec):
    template = (
        "{% for m in messages %}<|turn|>{{ m.content }}"
        "{{ '<|tool_call><tool_call|><|wait>' if m.tool_calls else '<|end|>' }}{% endfor %}"
    )
    text = text_with(spec, template, ["<|tool_call>", "<tool_call|>", "<|wait>"])
    assert text.turn_ends() == {1, text.vocabulary()["<|wait>"]}


def test_an_image_token_past_the_embedding_is_refused_only_in_a_prompt(tmp_path):
    write_checkpoint(tmp_path, "gemma3", vocab_size=270)
    names = {"image_token": "<image>"}
    cases.edit_json(tmp_path / "tokenizer_config.json", extra_special_tokens=names)
    text = Text(open_checkpoint(tmp_path).text)
    with pytest.raises(TwinmacError, match="<image>, for which the model has no embedding"):
        text.encode("an <image>")


@given(st.text(st.sampled_from("the usr\né한🙂𝄞"), max_size=20))
def test_streamed_text_never_splits_a_character(text, answer):
    prompt = text.encode("Go:한국어")
    stream, shown = text.stream(prompt), ""
    tokens = text.encode("Go:한국어" + answer)[len(prompt) :]
    for token in tokens:
        shown += stream.push(token)
        assert answer.startswith(shown)
    assert shown == answer
    assert stream.flush() == ""


def test_a_stream_keeps_the_space_after_a_special_token(text):
    stream = text.stream()
    tokens = [*text.encode("the"), 1, *text.encode("the user")[-2:]]
    assert "".join(map(stream.push, tokens)) == text.decode(tokens)


def test_a_character_that_is_cut_off_shows_only_at_the_end(text):
    stream = text.stream()
    assert "".join(map(stream.push, text.encode("the🙂")[:-1])) == "the"
    assert set(stream.flush()) == {BROKEN}


def test_a_stream_recovers_from_a_stray_byte(text):
    stream = text.stream()
    tokens = [*text.encode("한"), text.encode("🙂")[-1], *text.encode("a the")[-1:]]
    assert "".join(map(stream.push, tokens)) == f"한{BROKEN} the"


def test_a_row_of_the_embedding_with_no_token_has_no_text(spec):
    assert Text(spec).stream().push(299) == ""


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10**10 }}", "256 MiB of memory"),
        ("{{ messages[0].content * 10**6 }}", "1 MiB of text"),
    ],
)
def test_a_template_that_misbehaves_is_stopped(spec, template, cause):
    with pytest.raises(TwinmacError, match=f"chat template failed: .*{cause}"):
        Text(replace(spec, chat_template=template)).encode_chat(HELLO)


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9**99999999 }}",
    ],
)
def test_a_template_that_never_ends_is_stopped(spec, monkeypatch, template):
    monkeypatch.setattr(chat_template, "LIMIT_SECONDS", 0.2)
    with pytest.raises(TwinmacError, match=r"more than 0\.2 s"):
        Text(replace(spec, chat_template=template)).encode_chat(HELLO)


def test_a_conversation_goes_on_after_an_empty_answer(tmp_path):
    template = "{% for m in messages %}{{ m.content or raise_exception('Empty') }}{% endfor %}"
    model = Model(write_checkpoint(tmp_path, chat_template=template), "float")
    conversation = Conversation(model, None, 10)
    conversation.ask("One")
    conversation.record("")
    assert model.text.decode(conversation.ask("Two")[0]) == "Two"


def test_questions_are_rendered_each_by_itself(spec):
    text = Text(spec)
    chats = [[{"role": "user", "content": question}] for question in "ab"]
    assert text.encode_questions("ab") == list(map(text.encode_chat, chats))


@pytest.mark.parametrize(
    "messages", [[], ["Hello"], [{"role": "user"}], [{"content": "Hi"}], HELLO[0], 7]
)
def test_malformed_messages_are_refused(spec, messages):
    with pytest.raises(TwinmacError, match="a role and a content"):
        Text(spec).encode_chat(messages)


def test_a_chat_needs_a_template(tmp_path):
    text = Text(open_checkpoint(write_checkpoint(tmp_path, chat_template=None)).text)
    assert not text.has_chat_template
    with pytest.raises(TwinmacError, match="no chat template"):
        text.encode_chat(HELLO)


def test_bytes_that_are_not_utf8_are_refused(spec):
    with pytest.raises(TwinmacError, match="not valid UTF-8 at character 3"):
        Text(spec).encode(b"caf\xe9".decode(errors="surrogateescape"))
