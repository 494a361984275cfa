"""A small chat template for each format of tool calls, written apart from `ToolFormat`."""

from orchestrator.text import tool_formats as formats
from tests.support import harmony

_SKELETON = """
{%- macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro quoted(v) %}
    {%- if v is string %}<|"|>{{ v }}<|"|>
    {%- elif v is mapping %}{{ "{" }}
        {%- for k, e in v | dictsort %}{{ k }}:{{ quoted(e) }}{{ "," * not loop.last }}{% endfor %}
        {{- "}" }}
    {%- elif v is sequence %}[{% for e in v %}{{ quoted(e) }}{{ "," * not loop.last }}{% endfor %}]
    {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
@TOOLS
{%- for m in messages %}
    {{- "<|im_start|>" + m.role + "\n" + m.get("tool_call_id", "") }}
    {%- if m.reasoning_content %}{{ "@THINK" + m.reasoning_content + "@THOUGHT" }}{% endif %}
    {{- m.content }}
    {%- for c in m.tool_calls %}{% set name, given = c.function.name, c.function.arguments %}
        {{- @OPENING if loop.first else @BETWEEN }}@CALL{{ @CLOSING if loop.last }}
    {%- endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}""".replace(
    "* not loop.last", "if not loop.last"
)
_TOOLS = "{%- if tools %}{{ tools | tojson }}{% endif %}"
_THINK = ("<think>\n", "\n</think>\n\n")


def _template(call, opening="", between="", closing="", tools=_TOOLS, think=_THINK):
    """In `call`, each newline is written."""
    fills = {"TOOLS": tools, "THINK": think[0], "THOUGHT": think[1]}
    fills |= {"OPENING": repr(opening), "BETWEEN": repr(between), "CLOSING": repr(closing)}
    source = _SKELETON.replace("@CALL", call.replace("\n", '{{ "\\n" }}'))
    for name, text in fills.items():
        source = source.replace(f"@{name}", text)
    return source


def _each(pair):
    return f"{{% for k, v in given.items() %}}{pair}{{% endfor %}}"


def _dsml(block):
    pair = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ bare(v) }}'
    pairs = _each(pair + "</｜DSML｜parameter>\n")
    call = f'<｜DSML｜invoke name="{{{{ name }}}}">\n{pairs}</｜DSML｜invoke>\n'
    return _template(call, f"\n\n<｜DSML｜{block}>\n", closing=f"</｜DSML｜{block}>")


_XML_VALUE = "{{ v | tojson if v is iterable and v is not string else v }}"
_DEEPSEEK = {"opening": "<｜tool▁calls▁begin｜>", "closing": "<｜tool▁calls▁end｜>", "tools": ""}

TEMPLATES = {
    formats.HERMES: _template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", between="\n"),
    formats.QWEN3_CODER: _template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each(f"<parameter={{{{ k }}}}>\n{_XML_VALUE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    formats.GLM_4_5: _template(
        "\n<tool_call>{{ name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ bare(v) }}</arg_value>\n")
        + "</tool_call>",
        think=("\n<think>", "</think>"),
    ),
    formats.GLM_4_7: _template(
        "<tool_call>{{ name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
        + "</tool_call>"
    ),
    formats.MINIMAX_M2: _template(
        '<invoke name="{{ name }}">\n'
        + _each('<parameter name="{{ k }}">{{ bare(v) }}</parameter>\n')
        + "</invoke>\n",
        "\n<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
    ),
    formats.KIMI_K2: _template(
        "<|tool_call_begin|>{{ c.id if ':' in c.id else 'functions.' + name + ':0' }}"
        "<|tool_call_argument_begin|>{{ given | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    # Like the real ones, these two list no tools, and take arguments only as text.
    formats.DEEPSEEK_V3: _template(
        "<｜tool▁call▁begin｜>{{ c.type }}<｜tool▁sep｜>{{ name }}\n```json\n{{ '' + given }}\n```"
        "<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    formats.DEEPSEEK_V3_1: _template(
        "<｜tool▁call▁begin｜>{{ name + '<｜tool▁sep｜>' + given }}<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    formats.DEEPSEEK_V3_2: _dsml("function_calls"),
    formats.DEEPSEEK_V4: _dsml("tool_calls"),
    formats.GEMMA_4: _template(
        "<|tool_call>call:{{ name }}{{ quoted(given) }}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
    ),
    formats.GRANITE_3: _template(
        "{{ c.function | tojson }}",
        *("<|tool_call|>[", ", ", "]"),
        tools=_TOOLS + "Use <|tool_call|> followed by a JSON list.",
    ),
    formats.MISTRAL: _template(
        "{{ dict(c.function, id=c.id) | tojson }}", "[TOOL_CALLS][", ", ", "]"
    ),
    formats.MISTRAL_ARGS: _template(
        "[TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id }}[ARGS]{{ given | tojson }}"
    ),
    formats.LLAMA3: _template(
        "{{ {'name': name, 'parameters': given} | tojson }}",
        between="; ",
        tools=_TOOLS + "<|start_header_id|>ipython",
    ).replace("{{- m.content }}", "{{- m.content if not m.tool_calls }}"),
    formats.HARMONY: harmony.TEMPLATE,
}
