"""Each template here has one habit of a real one, which must not cost a message its text."""

import pytest

from orchestrator.text.chat import ChatFormat, Conversation
from orchestrator.text.tool_formats import Tool
from wire_protocol.errors import RequestError

TOOLS = [Tool("f", None, False, {"type": "function", "function": {"name": "f"}})]
IMAGE = [{"type": "text", "text": "See"}, {"type": "image"}]
NATIVE = "{# <tool_call> #}{% if tools %}{% endif %}"
TURN = "[{{ m.role }} {{ m.content }}]"
PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}[call {{ c.function.arguments | tojson }}]{% endfor %}"
CALLS_OR_TURN = f"{{% if m.tool_calls %}}{CALLS}{{% else %}}{TURN}{{% endif %}}"


def each(body, condition="true"):
    return f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def said(**contents):
    return [{"role": role.rstrip("_"), "content": text} for role, text in contents.items()]


def calls(*arguments, text=""):
    listed = [
        {"id": str(id), "type": "function", "function": {"name": "f", "arguments": each}}
        for id, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def result(id, content):
    return {"role": "tool", "tool_call_id": str(id), "content": content}


@pytest.fixture
def render(tmp_path):
    def render(template, messages, *tools, **options):
        chat = ChatFormat(tmp_path, template=template)
        return chat.render(Conversation(messages, *tools, **options))

    return render


def test_a_template_that_only_loops_over_parts(render):
    template, messages = each(f"[{PARTS}]"), said(system="S", user="U", assistant="A")
    assert render(template, messages) == "[S][U][A]"
    assert render(template, messages, continue_final_message=True) == "[S][U][A"


SYSTEMS = said(system="S", system_="D", user="U", assistant="A", system__="L", user_="V")
REST = each(TURN, "m.role != 'system'")
LAST_SYSTEM = "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (LAST_SYSTEM + REST, "S\n\nD\n\nL[user U]"),
        (
            each(refuse("m.role == 'system' and not loop.first") + TURN),
            "[system S\n\nD\n\nL][user U]",
        ),
        (each(refuse("m.role == 'system'") + TURN), "[user S\n\nD\n\nL\n\nU]"),
        (REST, "[user S\n\nD\n\nL\n\nU]"),
    ],
)
def test_system_messages_go_where_the_template_keeps_them(render, template, opening):
    assert render(template, SYSTEMS) == f"{opening}[assistant A][user V]"


def test_a_template_that_keeps_everything_gets_it_unchanged(render):
    assert render(each(TURN), SYSTEMS) == "".join(f"[{m['role']} {m['content']}]" for m in SYSTEMS)


def test_a_system_message_that_is_written_only_in_a_final_user_turn(render):
    opening = "{% if messages[-1].role == 'user' %}" + LAST_SYSTEM + "{% endif %}"
    messages = [*said(system="S", user="U"), calls({}), result(0, "R")]
    template = NATIVE + opening + each(CALLS_OR_TURN, "m.role != 'system'")
    assert render(template, messages, TOOLS) == "[user S\n\nU][call {}][tool R]"


def test_parallel_calls_are_history_for_a_template_that_takes_one(render):
    template = NATIVE + each(refuse("m.tool_calls | length > 1") + CALLS_OR_TURN)
    messages = [
        *said(user="U"),
        calls({"a": 0}, {"a": 1}, text="T"),
        result(1, "Y"),
        result(0, "X"),
    ]
    expected = '[user U][assistant T][call {"a": 0}][tool X][call {"a": 1}][tool Y]'
    assert render(template, messages, TOOLS) == render(template, messages) == expected


def test_text_beside_calls_is_kept_where_turns_must_alternate(render):
    out_of_turn = refuse("(m.role == 'user') != (loop.index0 is even)")
    template = NATIVE + each(out_of_turn, "m.role != 'tool' and not m.tool_calls")
    template += each(CALLS_OR_TURN)
    start = [*said(user="U", user_="V"), calls({}, text="T"), result(0, "R")]
    assert render(template, start) == "[user U\n\nV][assistant T][call {}][tool R]"
    assert render(template, start + said(assistant="A")).endswith("[tool R][assistant T\n\nA]")
    interrupted = [*said(user="U"), calls({}), result(0, "R"), *said(user="V")]
    assert render(template, interrupted).endswith("[tool R][assistant ][user V]")


def test_broken_arguments_for_a_template_that_needs_an_object(render):
    pairs = "{% for c in m.tool_calls %}{{ c.function.arguments.items() | list }}{% endfor %}"
    assert '{"a": ' in render(NATIVE + each(TURN + pairs), [*said(user="U"), calls('{"a": ')])


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (each(f"[{PARTS}]"), "[<tool_response>\nSee<image></tool_response>]"),
        (
            NATIVE + each(f"{{% if m.role == 'user' %}}{PARTS}{{% else %}}{TURN}{{% endif %}}"),
            "[tool See<image>]",
        ),
    ],
)
def test_an_image_in_a_result_or_a_system_message_keeps_its_place(render, template, ending):
    prompt = render(template, [*said(system=IMAGE, user="U"), calls({}), result(0, IMAGE)], TOOLS)
    assert prompt.endswith(ending)
    assert prompt.count("See<image>") == 2


def test_images_that_a_template_cannot_place_are_refused(render):
    with pytest.raises(RequestError, match="places none"):
        render(each(TURN), said(user=IMAGE))
    template = each(refuse("m.role == 'system' and not loop.first") + PARTS)
    with pytest.raises(RequestError, match="order"):
        render(template, said(user=[{"type": "image"}], system=[{"type": "image"}]))
