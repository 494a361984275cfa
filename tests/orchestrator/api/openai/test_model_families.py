"""Chat with models whose templates and tokens differ from SmolLM2's."""

import json

import pytest
import tokenizers

from tests.support.scripted_pools import http_endpoint, model_folder, scripted_service

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
# Like Mistral's, it insists on short call ids. Like DeepSeek's, it opens the reasoning itself.
TEMPLATE = """
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {%- for call in message.tool_calls %}
        {%- if call.id | length != 9 %}{{ raise_exception("bad id") }}{% endif %}
        {{- "[TOOL_CALLS]" + call.function | tojson + call.id }}
    {%- endfor %}
    {%- if message.role == "system" %}{{ raise_exception("no system role") }}{% endif %}
    {{- message.content + message.get("tool_call_id", "") }}
{%- endfor %}
{%- if enable_thinking is not false %}{{ "<think>\\n" }}{% endif %}"""


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    config = json.loads((model_folder() / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 49160}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    tokenizer = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with http_endpoint(scripted_service(folder)) as endpoint:
        yield endpoint


def ask(endpoint, messages=HI, **options):
    answer = endpoint.call("/v1/chat/completions", {"messages": messages, **options})
    assert answer.status == 200, answer.json
    prompt = endpoint.service.tokenizer.decode(endpoint.pools.last.input_ids)
    return answer.json["choices"][0]["message"], prompt


def test_defaults_come_from_the_generation_config(endpoint):
    ask(endpoint, temperature=0.1)
    params = endpoint.pools.last.sampling_params
    assert (params.temperature, params.top_k) == (0.1, 20)


@pytest.mark.parametrize("options", [{}, {"regex": "Yes|No"}])
def test_reasoning_that_the_prompt_opened(endpoint, options):
    endpoint.say("Hm.</think>Yes<|im_start|>")
    message, _ = ask(endpoint, **options)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    "options", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_ways_to_skip_reasoning(endpoint, options):
    endpoint.say("Yes")
    assert ask(endpoint, **options) == ({"role": "assistant", "content": "Yes"}, "Hi")


def test_native_tool_format_with_a_special_marker(endpoint):
    endpoint.say('</think>[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]')
    message, prompt = ask(endpoint, tools=TOOLS)
    (call,) = message["tool_calls"]
    assert (message["content"], call["function"]["arguments"]) == (None, '{"a": 1}')
    assert prompt.startswith(f"[AVAILABLE_TOOLS]{json.dumps(TOOLS)}Hi")

    call["id"] = "call_from_another_server"
    result = {"role": "tool", "tool_call_id": call["id"], "content": "="}
    _, prompt = ask(endpoint, [message, result], reasoning_effort="none")
    assert prompt[:-19] == '[TOOL_CALLS]{"name": "add", "arguments": {"a": 1}}'
    assert prompt[-19:-10] == prompt[-9:]


def test_a_template_that_refuses_is_a_400(endpoint):
    answer = endpoint.call(
        "/v1/chat/completions", {"messages": [{"role": "system", "content": "a"}]}
    )
    assert (answer.status, answer.json["error"]["param"]) == (400, "messages")
    assert "no system role" in answer.json["error"]["message"]


@pytest.mark.parametrize(
    ("prompt", "reply", "counts"),
    [
        ("Hi", "<think>a</think>b", [1, 2, 3, 3, 3]),
        ("Hi<think>\n", "a</think>b", [1, 2, 2, 2]),
        ("<think>Hi", "a", [0, 0]),
    ],
)
def test_generate_counts_reasoning_tokens(endpoint, prompt, reply, counts):
    endpoint.say(reply)
    events = endpoint.call("/generate", {"text": prompt, "stream": True}).events
    assert [event["meta_info"]["reasoning_tokens"] for event in events] == counts


@pytest.mark.parametrize("stream", [False, True])
def test_a_sentencepiece_reply_loses_only_the_space_of_its_first_word(tmp_path, stream):
    (tmp_path / "config.json").write_bytes((model_folder() / "config.json").read_bytes())
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    pieces = {piece: id for id, piece in enumerate(["<unk>", "<s>", "</s>", "▁Hi", "▁"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(pieces, "<unk>"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def content(**options):
        body = {"messages": HI, "stream": stream, "separate_reasoning": False, **options}
        answer = endpoint.call("/v1/chat/completions", body)
        if stream:
            return "".join(e["choices"][0]["delta"].get("content", "") for e in answer.events)
        return answer.json["choices"][0]["message"]["content"]

    with http_endpoint(scripted_service(tmp_path)) as endpoint:
        endpoint.say([1, 3, 3])
        assert (content(), content(continue_final_message=True)) == ("Hi Hi", " Hi Hi")
        assert (
            endpoint.call("/v1/completions", {"prompt": "Hi"}).json["choices"][0]["text"]
            == " Hi Hi"
        )
