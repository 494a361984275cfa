"""Daisi's calls, through its real client, over pools that say what a test tells them to."""

import json
import math

import grpc
import pytest
from daisi.exceptions import AuthenticationError, DaisiError
from protos.v1 import Inferences_pb2, Sessions_pb2

from orchestrator.api.daisi.protocol import SCHEMA
from orchestrator.api.daisi.state import Exchange, Inference, Session
from orchestrator.api.daisi.tools import Toolbox
from tests.support.rpc import Chat, channel_to, daisi_client, scripted_grpc
from tests.support.scripted_pools import MODEL, eventually
from wire_protocol.config import limits
from wire_protocol.errors import RequestError, StartupError

INFORMATION, FILE, MATH = range(3)


def tool(name):
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.fixture(scope="module")
def port(shared_endpoint, tmp_path_factory):
    tools = tmp_path_factory.mktemp("tools") / "tools.json"
    groups = {"InformationTools": [tool("clock")], "MathTools": [tool("double"), tool("negate")]}
    tools.write_text(json.dumps(groups))
    with scripted_grpc(shared_endpoint.service, daisi_tools=str(tools)) as port:
        yield port


@pytest.fixture
def client(endpoint, port):
    with daisi_client(port) as client:
        yield client


@pytest.fixture
def channel(port):
    with channel_to(port) as channel:
        yield channel


def last_prompt(endpoint):
    return endpoint.service.tokenizer.decode(endpoint.pools.last.input_ids)


def test_our_proto_agrees_with_the_clients():
    files = Inferences_pb2.DESCRIPTOR, Sessions_pb2.DESCRIPTOR
    rpcs = [rpc for f in files for each in f.services_by_name.values() for rpc in each.methods]
    for theirs in (kind for rpc in rpcs for kind in (rpc.input_type, rpc.output_type)):
        ours = SCHEMA.file.message_types_by_name[theirs.name].fields_by_name
        for field in theirs.fields:
            if field.name != "MoveToOrc":
                mine = ours[field.name]
                assert (mine.number, mine.is_repeated) == (field.number, field.is_repeated)
                assert mine.type == field.type or (field.enum_type and mine.type == mine.TYPE_INT32)
                assert mine.has_presence == field.has_presence, field.full_name


def test_a_conversation_from_start_to_end(endpoint, client):
    session, host, moved = client.session.create(model_name=MODEL)
    assert (host.Status, host.DirectConnect, moved) == (1, False, None)
    assert client.session.claim(session) == (True, MODEL)
    assert client.session.connect(session) == (session, True, False)
    assert client.session.connect(session) == (session, True, True)
    _, inference = client.inference.create(session_id=session, initialization_prompt="Be brief.")

    messages = list(client.inference.send("One", session_id=session))
    assert "".join(message.Content for message in messages) == "Hello there, world"
    for message in messages:
        assert (message.SessionId, message.InferenceId) == (session, inference)
        assert (message.Type, message.AuthorRole, bool(message.Content)) == (3, "assistant", True)
    endpoint.say("Fine")
    list(client.inference.send("Two", session_id=session))
    turns = ["system\nBe brief.", "user\nOne", "assistant\nHello there, world", "user\nTwo"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert last_prompt(endpoint) == expected + "<|im_start|>assistant\n"
    stats = client.inference.stats(session_id=session)
    assert (stats.Success, stats.LastMessageTokenCount, stats.SessionTokenCount) == (True, 2, 7)

    assert client.inference.close_inference(session_id=session)
    with pytest.raises(DaisiError, match="InferenceId is unknown"):
        client.inference.stats(session, inference)
    assert client.session.close_session(session)
    assert not client.session.close_session(session)
    assert client.session.claim(session) == (False, None)
    with pytest.raises(DaisiError, match="SessionId is unknown"):
        client.inference.create(session_id=session)


def test_an_inference_belongs_to_its_session(client):
    mine, other = Chat(client), Chat(client)
    with pytest.raises(DaisiError, match="InferenceId is unknown"):
        client.inference.stats(mine.ids["session_id"], other.ids["inference_id"])


@pytest.mark.parametrize(
    ("field", "value", "ours", "default", "expected"),
    [
        ("TokensKeep", 9, "tokens_keep", 1, 9),
        ("MaxTokens", 3, "max_new_tokens", 256, 3),
        ("DecodeSpecialTokens", True, "skip_special_tokens", True, False),
        ("Temperature", -1, "temperature", 0.8, 0),
        ("TopP", 1.5, "top_p", 0.95, 1),
        ("TopK", -7, "top_k", 40, -1),
        ("RepeatPenalty", 1.5, "repetition_penalty", 1.1, 1.5),
        ("FrequencyPenalty", 0.5, "frequency_penalty", 0, 0.5),
        ("PresencePenalty", -0.5, "presence_penalty", 0, -0.5),
        ("MinKeep", 4, "min_keep", 1, 4),
        ("MinP", 0.25, "min_p", 0, 0.25),
        ("PenalizeNewline", True, "penalize_newline", False, True),
        ("PenaltyCount", -1, "penalty_window", 64, 0),
        ("PreventEOS", True, "prevent_eos", False, True),
        ("TypicalP", 0.5, "typical_p", 1, 0.5),
    ],
)
def test_each_field_reaches_the_sampler(endpoint, client, field, value, ours, default, expected):
    for fields, wanted in (({}, default), ({field: value}, expected)):
        Chat(client).send(**fields)
        params = endpoint.pools.last.sampling_params
        assert (getattr(params, ours), params.temperature_last) == (wanted, True)


def test_an_anti_prompt_is_shown_but_not_remembered(endpoint, client, channel):
    chat = Chat(client)
    endpoint.say("Yes. User: more")
    messages = list(chat.send_current(channel, AntiPrompts=["###", "User:"], MaxTokens=32_000))
    assert "".join(message.Content for message in messages) == "Yes. User:"
    assert {message.Type for message in messages} == {4}
    assert messages[-1].MessageTokenCount == messages[-1].SessionTokenCount == 4
    chat.send()
    assert "assistant\nYes. <|im_end|>" in last_prompt(endpoint)


def test_special_tokens_and_thinking(endpoint, client):
    endpoint.say("a<|im_start|>b")
    assert Chat(client).say() == "ab"
    assert Chat(client).say(DecodeSpecialTokens=True) == "a<|im_start|>b<|im_end|>"
    endpoint.say("<think>Hm</think>So")
    messages = Chat(client, think_level=1).send()
    assert [(message.Type, message.Content) for message in messages][-1] == (3, "So")
    assert "".join(message.Content for message in messages if message.Type == 1) == "Hm"
    assert "step by step" in last_prompt(endpoint)


def test_tools_are_narrowed_and_calls_come_back(endpoint, client):
    call = {"name": "double", "arguments": {"a": 2}}
    endpoint.say(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    for options, fields, offered in (
        ({}, {"tool_name": "double"}, ["double"]),
        ({}, {"tool_group": MATH}, ["double", "negate"]),
        ({"tool_groups": [INFORMATION, FILE, MATH]}, {}, ["clock", "double", "negate"]),
    ):
        chat = Chat(client, **options)
        assert [(m.Type, json.loads(m.Content)) for m in chat.send(**fields)] == [(2, call)]
        assert [n for n in ("clock", "double", "negate") if n in last_prompt(endpoint)] == offered
        assert chat.stats().LastMessageToolCount == 1
    assert 2 not in {message.Type for message in chat.send(tool_group=INFORMATION)}
    assert json.dumps(call) in last_prompt(endpoint)
    with pytest.raises(DaisiError, match="cut short"):
        chat.send(tool_name="double", max_tokens=18)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"Text": ""}, "Text is empty"),
        ({"Text": "word " * 9000}, "Text does not fit"),
        ({"FrequencyPenalty": 3}, "FrequencyPenalty must be"),
        ({"TopP": math.nan}, "TopP must be"),
        ({"AntiPrompts": ["x" * 300]}, "AntiPrompts has"),
        ({"AntiPrompts": ["x"] * 70_000}, "entries"),
        ({"ToolGroup": FILE}, "ToolGroup names FileTools"),
        ({"ToolGroup": 99}, "ToolGroup must be"),
        ({"ToolGroup": MATH, "ToolName": "clock"}, "ToolName is 'clock'"),
        ({"ThinkLevel": 2}, "ThinkLevel cannot be Skilled"),
        ({"OutputFormat": 3}, "OutputFormat cannot be Base64"),
        ({"EnableTTS": True}, "EnableTTS"),
        ({"ImagePrompt": "a cat"}, "ImagePrompt"),
        ({"extra": b"\x80\x02\x01"}, "Field 32 of SendInferenceRequest"),
        ({"extra": b"\xff"}, "not a valid SendInferenceRequest"),
    ],
)
def test_bad_input_is_named(endpoint, client, channel, fields, named):
    chat = Chat(client)
    with pytest.raises(grpc.RpcError) as refusal:
        list(chat.send_current(channel, **fields))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert named in refusal.value.details()
    assert not endpoint.pools.handles
    assert chat.say() == "Hello there, world"


def test_newer_fields(endpoint, client, channel):
    fields = {"OutputFormat": 1, "ExampleOutput": "[1, 2]", "EnableTTS": False}
    assert {message.Format for message in Chat(client).send_current(channel, **fields)} == {1}
    assert endpoint.pools.last.sampling_params.json_schema and "[1, 2]" in last_prompt(endpoint)
    list(Chat(client).send_current(channel, ThinkLevel=1))
    assert "negate" in last_prompt(endpoint)


def test_a_grammar_that_fails_in_a_worker_is_blamed_on_the_operators_tools(endpoint, client):
    endpoint.say("One", pause_after=0, error=RequestError("ebnf cannot be followed.", "ebnf"))
    with pytest.raises(DaisiError, match="--daisi-tools cannot be followed"):
        Chat(client, tool_groups=[MATH]).send()


def test_a_failed_turn_is_not_remembered(endpoint, client):
    chat = Chat(client)
    endpoint.say("One two three", pause_after=2, error=RequestError("No workers.", status=503))
    with pytest.raises(DaisiError, match="No workers") as failure:
        chat.send("Lost")
    assert failure.value.__cause__.code() == grpc.StatusCode.UNAVAILABLE
    endpoint.say("Fine")
    chat.send()
    assert "Lost" not in last_prompt(endpoint)


@pytest.mark.parametrize("ending", ["cancel", "close inference", "close session"])
def test_an_unfinished_send_can_be_ended(endpoint, client, channel, ending):
    chat = Chat(client)
    endpoint.say("One two three", pause_after=2)
    call = chat.send_current(channel)
    next(call)
    with pytest.raises(DaisiError, match="still answering"):
        chat.send()
    if ending == "cancel":
        call.cancel()
    elif ending == "close inference":
        client.inference.close_inference(**chat.ids)
    else:
        client.session.close_session(chat.ids["session_id"])
    with pytest.raises(grpc.RpcError, match="CANCELLED" if ending == "cancel" else "was closed"):
        list(call)
    eventually(lambda: endpoint.pools.handles[0].cancelled)


def test_a_server_with_keys_a_limit_a_forced_revision_and_no_tools(endpoint, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DAISI_SESSIONS", 1)
    settings = {"api_key": ("secret",), "admin_key": "root", "daisi_revision": "current"}
    with scripted_grpc(endpoint.service, **settings) as port, daisi_client(port, "wrong") as client:
        with pytest.raises(DaisiError, match="missing or wrong"):
            client.session.create()
        with pytest.raises(AuthenticationError, match="SecretKey"):
            client.auth.create_client_key("wrong")
        client.config.client_key, _ = client.auth.create_client_key("secret")
        chat = Chat(client)
        assert {message.Type for message in chat.send()} == {4}
        for fields in ({"tool_group": INFORMATION}, {"tool_name": "clock"}):
            with pytest.raises(DaisiError, match="without --daisi-tools"):
                chat.send(**fields)
        with pytest.raises(DaisiError, match="limit of 1 sessions"):
            client.session.create()
        client.config.client_key = "root"
        with pytest.raises(DaisiError, match="ModelName 'other' does not exist"):
            client.session.create(model_name="other")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("[", "Bad --daisi-tools"),
        (json.dumps({"Maths": []}), "'Maths' is not one of"),
        (json.dumps({"MathTools": [{"type": "function", "function": {}}]}), "name is required"),
    ],
)
def test_a_bad_file_of_tools_stops_the_start(tmp_path, content, problem):
    (tmp_path / "tools.json").write_text(content)
    with pytest.raises(StartupError, match=problem):
        Toolbox(str(tmp_path / "tools.json"))


def test_a_file_of_tools_may_begin_with_a_bom(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps({"MathTools": [tool("f")]}), "utf-8-sig")
    assert [each.name for each in Toolbox(str(tmp_path / "tools.json")).everything] == ["f"]


def test_a_long_history_keeps_its_two_ends():
    inference = Inference(Session(), None, "Basic", [])
    for turn in range(500):
        inference.remember(Exchange({"turn": turn}, {}, tokens=10), context_length=100)
        assert len(inference.history) <= 30
    turns = [exchange.question["turn"] for exchange in inference.history]
    assert (turns[:5], turns[-10:]) == ([0, 1, 2, 3, 4], list(range(490, 500)))
