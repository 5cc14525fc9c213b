"""Whatever a template has no place for still reaches the prompt."""

import pytest

from tests.marked_text import text_with
from twinmac.models.checkpoint import open_checkpoint
from twinmac.server.habits import Habits
from twinmac.server.history import for_template

TOOLS = [{"type": "function", "function": {"name": "time"}}]
SYSTEM, USER = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "When?"}
CALL = '{"name": "time", "arguments": {"zone": "é"}}'
LISTING = "{{ 'Tools.' if tools }}"


def turns(body="{{ m.content }}"):
    return "{% for m in messages %}({{ m.role }}:" + body + "){% endfor %}"


def exchange(*ids, arguments='{"zone": "é"}'):
    function = {"name": "time", "arguments": arguments}
    calls = [{"id": it, "type": "function", "function": function} for it in ids]
    results = [{"role": "tool", "tool_call_id": it, "content": "noon"} for it in ids]
    return [USER, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.fixture(scope="module")
def prompt(checkpoint):
    spec = open_checkpoint(checkpoint).text

    def render(template, messages, tokens=(), tools=TOOLS):
        text = text_with(spec, template, tokens)
        ids = text.encode_chat(*for_template(messages, tools, Habits(text, bool(tools))))
        assert all(text.vocabulary()[it] in ids for it in tokens)
        return text.decode(ids)

    return render


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        (
            ["<|tool_call_start|>", "<|tool_call_end|>"],
            "<|tool_call_start|>[time(zone='é'), time(zone='é')]<|tool_call_end|>",
        ),
        (["<|tool_call|>", "<|/tool_call|>"], f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>"),
        (["<|tool_call|>"], f"<|tool_call|>[{CALL}, {CALL}]"),
        (["<tool_call>", "</tool_call>"], "\n".join([f"<tool_call>\n{CALL}\n</tool_call>"] * 2)),
    ],
)
def test_calls_that_a_template_drops_are_written_in_the_models_format(prompt, tokens, words):
    found = prompt(LISTING + turns(), exchange("1", "2"), tokens)
    assert found == f"Tools.(user:When?)(assistant:{words})(tool:noon)(tool:noon)"


def test_tools_go_where_a_template_wants_them_in_the_system_message(prompt):
    template = turns("{{ m.content + m.get('tools', '') }}")
    assert prompt(template, [SYSTEM, USER]) == '(system:Be brief[{"name": "time"}])(user:When?)'
    assert prompt(template, [USER]) == '(system:[{"name": "time"}])(user:When?)'


def test_a_template_that_only_speaks_of_tools_gets_them_as_text(prompt):
    assert '{"name": "time"}' in prompt("You have no tools. " + turns(), [USER])


def test_a_template_of_two_alternating_roles_gets_everything(prompt):
    check = "{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}"
    found = prompt(turns(check + "{{ m.content }}"), [SYSTEM, *exchange("1", "2"), USER])
    assert found.startswith("(user:Be brief\n\nYou may call") and "\n\nWhen?)(assistant:" in found
    assert found.endswith("(user:" + "<tool_response>noon</tool_response>\n" * 2 + "When?)")


def test_a_system_message_that_a_template_shows_only_at_the_end_is_kept(prompt):
    template = LISTING + (
        "{% for m in messages if m.role != 'system' %}{{ messages[0].content + '\n\n' "
        "if loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }};"
        "{% endfor %}"
    )
    for rest in ([USER], exchange("1")):
        found = prompt(template, [SYSTEM, USER, {"role": "assistant", "content": "Now"}, *rest])
        assert found.startswith("Tools.When?;Now;Be brief\n\nWhen?;")


def test_ids_are_shortened_only_for_a_template_that_demands_it(prompt):
    body = "{{ m.content }}{% for id in m.get('tool_calls', []) | map(attribute='id') | list "
    body += "+ [m.tool_call_id] | select | list %} {{ id }} CHECK{% endfor %}"
    chat = exchange(*(ids := ["call_" + "0" * 24, "call_" + "0" * 23 + "1"]))
    assert prompt(LISTING + turns(body), chat).count(ids[0]) == 2
    strict = body.replace("CHECK", "{{ raise_exception('No') if id | length != 9 }}")
    found = [it for it in prompt(LISTING + turns(strict), chat).split() if it.isalnum()]
    assert found[:2] == found[2:] and len(set(found)) == 2


def test_a_call_needs_neither_content_nor_arguments(prompt):
    body = "{{ m.content + '' }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    found = prompt(LISTING + turns(body), exchange("1", arguments=""))
    assert '(assistant:{"name": "time", "arguments": {}})' in found


@pytest.mark.parametrize("role", ["user", "tool"])
def test_text_parts_are_not_printed_as_data(prompt, role):
    body = f"{{{{ m.content if m.role == '{role}' }}}}"
    message = {"role": role, "content": [{"type": "text", "text": "noon"}]}
    assert prompt(LISTING + turns(body), [message]) == f"Tools.({role}:noon)"
