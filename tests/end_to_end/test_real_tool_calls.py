"""A real model that was trained to call tools does so unprompted, through the `openai` client."""

import json

import openai
import pytest

from tests.support.server import serve

MODEL = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets a city's weather", "parameters": CITY}
OPTIONS = {"model": MODEL, "tools": [{"type": "function", "function": WEATHER}], "temperature": 0}


@pytest.fixture(scope="module")
def client():
    with (
        serve(MODEL) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        assert "Tool calls: Hermes format\n" in server.output
        yield client


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_under_auto_and_an_answer_from_its_result(client, streams):
    def ask():
        if not streams:
            return client.chat.completions.create(messages=messages, max_tokens=60, **OPTIONS)
        with client.chat.completions.stream(messages=messages, max_tokens=60, **OPTIONS) as stream:
            return stream.get_final_completion()

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    (choice,) = ask().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    messages += [choice.message, result]
    (choice,) = ask().choices
    assert choice.finish_reason == "stop" and "17" in choice.message.content
