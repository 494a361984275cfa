"""A chat with no dialect: a `ChatRequest` goes in, and events come out."""

import asyncio
import itertools
import json
import random

import pytest

from orchestrator.api.core.chat.events import (
    ChatFinish,
    ReasoningDelta,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from orchestrator.api.core.chat.prepare import prepare_chat, tokenize_chat
from orchestrator.api.core.chat.request import ChatRequest, ToolChoice
from orchestrator.api.core.generation import Choice, Ending
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.tool_formats import Tool
from wire_protocol.errors import RequestError

TOOLS = [Tool(name, None, False, {"type": "function", "function": {"name": name}}) for name in "fg"]
CALLS = [{"name": "f", "arguments": {"a": [1, "}"]}}, {"name": "g", "arguments": {"b": 2}}]
REPLY = "<think>Hm, so</think>Look:" + "then".join(
    f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS
)


def chat_request(**fields):
    return ChatRequest([{"role": "user", "content": "Hi"}], tools=TOOLS, **fields)


def events_of(service, prepared, pieces, ending):
    choice = Choice(0, prepared.request.sampling_params, Detokenizer(service.tokenizer))
    parser = prepared.format.parser(choice)
    events = [event for piece in pieces[:-1] for event in parser.feed(piece)]
    choice.end(ending)
    return events + parser.feed(pieces[-1])


def test_any_split_gives_the_same_events_and_never_interrupts_a_call(endpoint):
    service, rng = endpoint.service, random.Random(0)
    prepared = asyncio.run(prepare_chat(service, chat_request()))
    for _ in range(300):
        cuts = [0, *sorted(rng.sample(range(len(REPLY)), rng.randrange(12))), len(REPLY)]
        pieces = [REPLY[start:end] for start, end in itertools.pairwise(cuts)]
        *events, finish = events_of(service, prepared, pieces, Ending.STOP)
        assert finish == ChatFinish(Ending.STOP, None, awaits_tools=True)

        texts, calls = {ReasoningDelta: "", TextDelta: ""}, []
        for before, event in itertools.pairwise([None, *events]):
            if isinstance(event, ToolCallStart):
                calls.append([event.name, ""])
                continue
            assert event.text
            if isinstance(event, ToolCallArguments):
                assert before.index == event.index == len(calls) - 1
                calls[-1][1] += event.text
            else:
                texts[type(event)] += event.text
        assert texts == {ReasoningDelta: "Hm, so", TextDelta: "Look:then"}
        assert [{"name": name, "arguments": json.loads(text)} for name, text in calls] == CALLS


def test_a_reply_that_is_cut_short_awaits_no_tools(endpoint):
    prepared = asyncio.run(prepare_chat(endpoint.service, chat_request()))
    finish = events_of(endpoint.service, prepared, [REPLY[:-16]], Ending.LENGTH)[-1]
    assert finish == ChatFinish(Ending.LENGTH, None, awaits_tools=False)


def test_counting_gives_the_prompt_that_would_run(endpoint):
    ids = asyncio.run(tokenize_chat(endpoint.service, chat_request()))
    assert ids == asyncio.run(prepare_chat(endpoint.service, chat_request())).request.input_ids


def test_errors_are_in_the_clients_spelling(endpoint):
    spelling = {"messages": "input", "tool_choice": "pick"}
    for chat, message in (
        (ChatRequest([]), "input must have"),
        (ChatRequest([{"role": "user", "content": "word " * 9000}]), r"input has \d+ tokens"),
        (chat_request(tool_choice=ToolChoice("required", {"h"})), "pick names a function"),
    ):
        chat.spelling |= spelling
        with pytest.raises(RequestError, match=message):
            asyncio.run(prepare_chat(endpoint.service, chat))
