"""Context shifts, and the Daisi fields whose effect needs the engine, on real ranks."""

import gc
import json
import re
import weakref
from pathlib import Path

import pytest

from orchestrator.api.core.generation import Generation
from orchestrator.router.policy.targets import Targets
from tests.support.live import live_endpoint
from tests.support.rpc import Chat, channel_to, daisi_client, grpc_server
from tests.support.scripted_pools import eventually
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import RequestError

CONTEXT = 64
PROMPT = list(range(40, 60))


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = make_tiny_model("llama", tmp_path_factory.mktemp("model"))
    with live_endpoint(folder) as live:
        submit = live.pools.submit
        live.submitted = []

        def record(request, listener):
            live.submitted.append(request)
            return submit(request, listener)

        live.pools.submit = record
        yield live


@pytest.fixture(autouse=True)
def small_context(live):
    live.pools.context_length = CONTEXT
    live.submitted.clear()


@pytest.fixture(scope="module")
def port(live, tmp_path_factory):
    tools = tmp_path_factory.mktemp("tools") / "tools.json"
    schema = {"properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
    function = {"name": "lamp", "parameters": schema | {"required": ["on"]}}
    tools.write_text(json.dumps({"MediaTools": [{"type": "function", "function": function}]}))
    with live.enter(grpc_server(live.service, daisi_tools=str(tools))) as port:
        yield port


@pytest.fixture
def client(port):
    with daisi_client(port) as client:
        yield client


def generate(live, prompt=PROMPT, **sampling):
    sampling = {"temperature": 0, "ignore_eos": True, "tokens_keep": 8} | sampling
    return live.post("/generate", {"input_ids": prompt, "sampling_params": sampling})


@pytest.mark.parametrize(("keep", "kept"), [(8, 8), (0, 1), (-1, 20), (16_000, 20)])
def test_a_shift_is_a_new_prefill_of_the_kept_tokens(live, keep, kept):
    reply = generate(live, tokens_keep=keep, max_new_tokens=120)
    window, expected = PROMPT, []
    while len(expected) < 120:
        ids = generate(live, window, tokens_keep=None, max_new_tokens=120)["output_ids"]
        expected += ids
        window = window[:kept] + (window + ids)[kept + (CONTEXT - kept) // 2 :]
    assert reply["output_ids"] == expected[:120]
    info = reply["meta_info"]
    assert (info["prompt_tokens"], info["completion_tokens"]) == (20, 120)
    assert info["finish_reason"]["type"] == "length"


def test_choices_keep_their_seeds_and_stops(live):
    options = {"temperature": 1, "max_new_tokens": 110}
    together = generate(live, n=2, seed=5, **options)
    seeds = [request.sampling_params.seed for request in live.submitted]
    assert len(set(seeds)) == len(seeds) > 3
    for index, choice in enumerate(together):
        assert choice["output_ids"] == generate(live, seed=5 + index, **options)["output_ids"]

    text = generate(live, regex="[a-z]{60}", seed=5, ignore_eos=False, **options)["text"]
    assert re.fullmatch("[a-z]{48}", text)  # The grammar's output alone has filled the context.
    stop = text[CONTEXT - len(PROMPT) - 2 :][:4]  # on both sides of the shift
    stopped = generate(live, regex="[a-z]{60}", seed=5, stop=stop, **options)
    assert stopped["text"] == text[: text.index(stop)]


def test_the_penalty_window_spans_a_shift(live):
    penalty = {"repetition_penalty": 100, "presence_penalty": 2, "penalty_window": 5}
    few = {str(token): 3 for token in range(70, 77)}
    ids = generate(live, max_new_tokens=150, logit_bias=few, **penalty)["output_ids"]
    assert len(live.submitted) > 3
    assert all(len(set(ids[start : start + 6])) == 6 for start in range(145))


def test_a_grammar_spans_a_shift(live):
    reply = generate(live, list(range(40, 100)), regex="a{20}b{10}", ignore_eos=False)
    assert (reply["text"], len(live.submitted)) == ("a" * 20 + "b" * 10, 2)


def test_a_prompt_past_the_context_is_shifted_first(live):
    prompt = list(range(40, 140))
    body = {"prompt": prompt, "max_tokens": 70, "tokens_keep": 8, "ignore_eos": True}
    usage = live.post("/v1/completions", body)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (100, 70)
    assert live.submitted[0].input_ids == prompt[:8] + prompt[8 + 2 * 28 :]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input_embeds": [[0.0] * 64]}, "cannot be combined with input_embeds"),
        ({"input_ids": [5] * 99, "return_logprob": True, "logprob_start_len": 0}, "whole prompt"),
    ],
)
def test_what_cannot_shift_is_refused(live, fields, named):
    answer = live.call("/generate", fields | {"sampling_params": {"tokens_keep": 4}})
    assert (answer.status, named in answer.json["error"]["message"]) == (400, True)


def test_a_shift_does_not_restart_the_timeout(live, monkeypatch):
    monkeypatch.setattr(live.pools.fleet, "targets", Targets(timeout=0.3))
    sampling = {"tokens_keep": 8, "ignore_eos": True, "max_new_tokens": 100_000}
    assert live.call("/generate", {"input_ids": PROMPT, "sampling_params": sampling}).status == 504


def test_a_shift_within_the_timeout_goes_on(live, monkeypatch):
    monkeypatch.setattr(live.pools.fleet, "targets", Targets(timeout=3600))
    sampling = {"tokens_keep": 8, "ignore_eos": True, "max_new_tokens": CONTEXT}
    answer = live.post("/generate", {"input_ids": PROMPT, "sampling_params": sampling})
    assert len(answer["output_ids"]) == CONTEXT and len(live.submitted) > 1


def test_a_daisi_conversation_outgrows_the_context(live, client):
    chat = Chat(client, initialization_prompt="Be brief.")
    for turn in range(10):
        chat.send(f"Turn {turn}", max_tokens=12, TokensKeep=18, PreventEOS=True)
        assert chat.stats().SessionTokenCount == 12 * (turn + 1)
    decode = live.service.tokenizer.decode
    prompts = [decode(request.input_ids) for request in live.submitted]
    assert all(prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>") for prompt in prompts)
    assert "Turn 9" in decode(next(r for r in live.submitted[::-1] if not r.output_ids).input_ids)


def test_daisi_sampling_fields_take_effect(live, client):
    live.pools.context_length = 1024

    def say(**fields):
        fields = {"Seed": -3, "MaxTokens": 24, "PreventEOS": True, "Temperature": 1} | fields
        return Chat(client).say(**fields)

    drawn, greedy = say(), say(Temperature=0)
    assert drawn == say() != say(Seed=4)
    assert drawn != greedy == say(TopK=1) == say(TopP=0) == say(MinP=1)
    assert say(TopP=0, MinKeep=20) != greedy != say(Temperature=0, TypicalP=0.05)
    unpenalized = say(Temperature=0, RepeatPenalty=1)
    for penalty in ({"RepeatPenalty": 0.1}, {"FrequencyPenalty": -2}, {"PresencePenalty": -2}):
        fields = {"Temperature": 0, "RepeatPenalty": 1} | penalty
        assert say(**fields) != unpenalized == say(PenaltyCount=0, **fields)


def test_a_named_tool_is_called(live, client):
    live.pools.context_length = 1024
    (message,) = Chat(client).send(tool_name="lamp", Seed=1)
    call = json.loads(message.Content)
    assert (message.Type, call["name"], list(call["arguments"])) == (2, "lamp", ["on"])


def test_a_cancelled_send_frees_the_workers(live, port, client):
    with channel_to(port) as channel:
        call = Chat(client).send_current(channel, MaxTokens=-1, PreventEOS=True)
        while next(call).MessageTokenCount < CONTEXT:
            pass
        call.cancel()
        eventually(lambda: not live.pools.busy)


def test_the_examples_in_the_docs_run(live, port):
    live.pools.context_length = 1024
    page = (Path(__file__).parents[4] / "docs" / "grpc.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 2
    for code in examples:
        ours = {"8000": live.port, "8001": port, "HuggingFaceTB/SmolLM2-135M-Instruct": "tiny"}
        for documented, actual in ours.items():
            code = code.replace(documented, str(actual))
        exec(code, {})


@pytest.mark.parametrize("ending", ["length", "stop", "cancel"])
def test_an_ended_request_is_freed_without_the_collector(live, monkeypatch, ending):
    text = generate(live, max_new_tokens=60)["text"]
    generations, on_prompt = [], Generation.on_prompt

    def note(generation, report):
        generations.append(weakref.ref(generation))
        on_prompt(generation, report)
        if ending == "cancel":
            generation.on_error(RequestError("Enough."))

    monkeypatch.setattr(Generation, "on_prompt", note)
    sampling = {"temperature": 0, "ignore_eos": True, "tokens_keep": 8, "max_new_tokens": 60}
    sampling |= {"n": 2, "stop": text[5:15] if ending == "stop" else None}
    gc.disable()
    try:
        live.call("/generate", {"input_ids": PROMPT, "sampling_params": sampling})
        eventually(lambda: generations and not generations[0]())
    finally:
        gc.enable()
