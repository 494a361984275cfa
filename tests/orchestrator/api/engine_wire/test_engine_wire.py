"""The engine wire, between a bare frontend and real ranks."""

import contextlib
import random
import zlib

import msgspec
import numpy as np
import pytest

from orchestrator.api.engine_wire import inputs, link
from orchestrator.api.engine_wire.link import engine_wire, handshake_address
from orchestrator.api.engine_wire.outputs import ENGINE_DEAD, BatchTokenIDOutSlim
from tests.support.cluster import until
from tests.support.frontend import (
    Frontend,
    decode,
    encode,
    smg,
    smg_worker_url,
    socket_folder,
    wire_add,
)
from tests.support.live import live_endpoint
from tests.support.server import wait_until
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.request import MultimodalInputs, MultimodalItem, SessionParams, WireTensor

# What `smg` 1.13.0 sent for /generate with rid "r1", ids 1 to 3, 3 new tokens and temperature 0.
CAPTURED = bytes.fromhex(
    "9bb9546f6b656e697a656447656e6572617465526571496e707574a27231c0c093010203dc001d03c0c0cb3ff00000"
    "00000000cb3ff000000000000001cb0000000000000000cb0000000000000000cb0000000000000000cb3ff0000000"
    "00000000c0c0c0c0c2c3c3c2c0c0c0c0c0c0019000c3c2ff00c0c2"
)
LONG = {"max_new_tokens": 2000}
JUNK = [
    *(None, True, 0, -1, 1, 2**64 - 1, -(2**63), 0.5, float("nan"), "", "a", b"a"),
    *([], [[]], [None], ["a"], [1], [[1.0]], {}, {"a": {}}, {1: 2}, msgspec.msgpack.Ext(3, b"a")),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def live(model):
    with live_endpoint(model) as endpoint:
        yield endpoint


@pytest.fixture
def frontend(live):
    with (
        socket_folder() as folder,
        contextlib.closing(Frontend(folder)) as frontend,
        live.enter(engine_wire(live.service, frontend.address)),
    ):
        frontend.registration = frontend.accept()
        yield frontend


def joined(rows, column):
    return [entry for row in rows for entry in row[column]]


def generate(live, prompt, sampling, **fields):
    params = {"max_new_tokens": 4, "ignore_eos": True} | sampling
    return live.post("/generate", {"input_ids": prompt, "sampling_params": params} | fields)


def test_the_captured_add_decodes():
    request = inputs.Add([CAPTURED]).request()
    params = request.sampling_params
    assert (request.rid, request.input_ids, request.stream) == ("r1", [1, 2, 3], False)
    assert (params.max_new_tokens, params.temperature, params.top_k) == (3, 1.0, 1)
    assert params.is_normalized and params.seed == zlib.crc32(b"r1")


def test_our_own_fields_are_not_read_from_the_wire():
    add = wire_add("a", data_parallel_rank=1)
    add += [0, "a later field of the wire"]
    add[5] += [0.5, ["and another"]]
    request = inputs.Add([encode(add)]).request()
    assert (request.data_parallel_rank, request.disagg_prefill_dp_rank) == (1, None)
    assert (request.cache_salt, request.sampling_params.typical_p) == (None, 1.0)


def test_a_tensor_may_name_an_aux_frame():
    def read(frame):
        item = MultimodalItem(feature=WireTensor("uint8", [2], frame))
        payload = encode(wire_add("a", multimodal_inputs=MultimodalInputs(mm_items=[item])))
        return inputs.Add([payload, b"no", b"ok"]).request().multimodal_inputs.mm_items[0]

    assert read(2).feature.data == msgspec.msgpack.Ext(3, b"ok")
    for missing in (-1, 0, 3):
        with pytest.raises(RequestError, match="multimodal_inputs names frame"):
            read(missing)


def test_damaged_bytes_are_read_or_refused():
    rng, outcomes = random.Random(0), set()
    hostile = [b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\x91" * 5000, b"\xa1\xff"]
    for _ in range(20_000):
        payload = bytearray(CAPTURED)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(payload))
            payload[at : at + 1] = rng.choice([rng.randbytes(1)] * 12 + [b"", *hostile])
        try:
            outcomes.add(type(inputs.Add([bytes(payload)]).request()).__name__)
        except (inputs.Unreadable, RequestError) as refusal:
            outcomes.add(type(refusal).__name__)
    assert outcomes == {"TokenizedGenerateReqInput", "Unreadable", "RequestError"}


def test_addresses():
    assert handshake_address("tcp://127.0.0.1:30500") == "tcp://127.0.0.1:30500"
    assert (
        handshake_address("smg+ipc://a") == f"tcp://127.0.0.1:{20000 + 0xAF63DC4C8601EC8C % 10**4}"
    )
    with pytest.raises(StartupError, match="--engine-wire"):
        handshake_address("127.0.0.1:30500")


def test_the_captured_add_gets_a_batch(live, frontend):
    assert frontend.registration["max_model_len"] == 2048
    assert frontend.registration["num_gpu_blocks"] == 2 * 2048 // 16
    frontend.send(b"\x00", CAPTURED)
    first, last = decode(frontend.frame()), decode(frontend.frame())
    expected = generate(live, [1, 2, 3], {"temperature": 0, "max_new_tokens": 3})["output_ids"]
    assert first[:4] == ["BatchTokenIDOutSlim", ["r1"], [expected[:1]], [""]]
    assert last[2:12] == [[expected[1:]], ["length"], [3], [3], [0], [[]], [[]], 0, 0, 0]
    assert (len(last), first[10], last[13]) == (27, 1, 256)
    assert last[15:17] == [[], []] and last[17:] == [[[]]] * 10
    assert last[14] == [{"type": "length", "length": 3}]


@pytest.mark.parametrize(
    ("stream", "interval", "totals"), [(False, 7, [1, 50, 100, 110]), (True, 40, [1, 40, 80, 110])]
)
def test_how_often_tokens_are_reported(live, frontend, stream, interval, totals):
    frontend.add("é", sampling={"max_new_tokens": 110, "stream_interval": interval}, stream=stream)
    rows = frontend.rows_until_end("é")
    assert [row["completion_tokens"] for row in rows] == totals
    seeded = {"max_new_tokens": 110, "seed": zlib.crc32("é".encode())}
    assert joined(rows, "output_ids") == generate(live, [5, 6, 7], seeded)["output_ids"]


def test_requests_that_step_together_share_a_batch(frontend):
    for rid in "abc":
        frontend.add(rid, sampling=LONG, stream=True)
    while len(rows := frontend.rows()) < 3:
        assert not any(row["finished_reasons"] for row in rows)
    assert {row["rids"] for row in rows} == set("abc")


def test_logprobs_equal_those_of_generate(live, frontend):
    prompt, sampling = list(range(10, 50)), {"seed": 3}
    asked = {"return_logprob": True, "logprob_start_len": 20, "top_logprobs_num": 2}
    frontend.add("a", prompt, sampling | {"top_k": 2**30}, stream=True, **asked)
    rows, meta = (
        frontend.rows_until_end("a"),
        generate(live, prompt, sampling, **asked)["meta_info"],
    )
    for side in ("input", "output"):
        logprobs, ids, _ = zip(*meta[f"{side}_token_logprobs"], strict=True)
        assert joined(rows, f"{side}_token_logprobs_idx") == list(ids)
        assert joined(rows, f"{side}_token_logprobs_val") == pytest.approx(logprobs, abs=0.02)
        best = [top and top[0][1] for top in meta[f"{side}_top_logprobs"]]
        assert [top and top[0] for top in joined(rows, f"{side}_top_logprobs_idx")] == best
        tops = joined(rows, f"{side}_top_logprobs_val")
        assert all(top[0] > top[1] for top in tops if top) and len(tops) == len(ids)


def test_probed_logprobs_and_hidden_states_equal_those_of_generate(live, frontend):
    prompt, sampling = list(range(60, 80)), {"seed": 3}
    asked = {"return_logprob": True, "logprob_start_len": 15, "token_ids_logprob": [9, 4]}
    asked["return_hidden_states"] = True
    frontend.add("a", prompt, sampling, stream=True, **asked)
    rows = frontend.rows_until_end("a")
    meta = generate(live, prompt, sampling, **asked)["meta_info"]

    first, *probed = joined(rows, "input_token_ids_logprobs_val")
    probed += joined(rows, "output_token_ids_logprobs_val")
    triples = meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"]
    assert first is None and np.shape(probed) == (4 + 4, 2)
    assert np.allclose(probed, [[entry[0] for entry in each] for each in triples], atol=0.02)

    of_prompt, *later = meta["hidden_states"]
    assert np.allclose(joined(rows, "input_hidden_states"), of_prompt, atol=0.02)
    assert np.allclose(joined(rows, "output_hidden_states"), [of_prompt[-1], *later], atol=0.02)


def test_a_stop_string_and_a_session(live, frontend):
    session = live.post("/open_session", {})
    sampling = {"regex": "abcdef", "stop_strs": ["cd"], "max_new_tokens": None}
    frontend.add("a", sampling=sampling, session_params=SessionParams(id=session))
    detail = frontend.rows_until_end("a")[-1]["finish_reason_details"]
    assert detail == {"type": "stop", "matched": "cd"}
    frontend.add("b", [9], session_params=SessionParams(id=session, rid="a"))
    assert frontend.rows_until_end("b")[-1]["prompt_tokens"] == 3 + 4 + 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"validation_error": "too long", "prompt": None}, "Invalid request: too long"),
        ({"prompt": None}, "input_ids"),
        ({"prompt": ["a"]}, "input_ids"),
        ({"sampling": {"n": 2}}, "n must be 1"),
        ({"sampling": {"top_p": "high"}}, "top_p"),
        ({"sampling": {"regex": "("}}, "regex"),
        ({"token_ids_logprob": [1]}, "token_ids_logprob"),
        ({"custom_logit_processor": '{"callable": "80"}'}, "custom_logit_processor"),
        ({"session_params": SessionParams(id="none")}, "session_params.id"),
        ({"input_multi_ids": [[1]]}, "input_multi_ids"),
        ({"data_parallel_rank": 1}, "data_parallel_rank"),
    ],
)
def test_what_cannot_be_served_is_aborted_by_name(frontend, fields, message):
    frontend.add("a", **fields)
    (row,) = frontend.rows_until_end("a")
    assert (row["finished_reasons"], row["output_ids"]) == ("abort", [])
    assert message in row["finish_reason_details"]["message"]
    assert row["finish_reason_details"]["status_code"] == 400


def test_every_mangled_add_ends_once(frontend):
    rng, open_rids = random.Random(0), set()
    for frames in ([b""], [b"\x00"], [b"\x00", b"\xc1"], [b"\x01", b"\x05"], [b"\x03", b""]):
        frontend.send(*frames)
    for number in range(600):
        add = wire_add(str(number), sampling={"ignore_eos": False}, return_logprob=True)
        slots = [(add, at) for at in range(2, 25)] + [(add[5], at) for at in range(1, 29)]
        for array, at in rng.sample(slots, rng.randint(1, 2)):
            array[at] = rng.choice(JUNK)
        frontend.send(b"\x00", encode(add))
        open_rids.add(str(number))
    while open_rids:
        for row in frontend.rows():
            assert row["rids"] in open_rids
            if detail := row["finish_reason_details"]:
                assert detail.get("status_code", 400) == 400, detail
                open_rids.remove(row["rids"])


def test_aborts(live, frontend):
    frontend.add("running", sampling=LONG)
    frontend.rows()
    frontend.abort("running", "early")
    frontend.add("early")
    assert frontend.rows_until_end("early")[-1]["finished_reasons"] == "abort"
    assert not live.pools.busy

    frontend.abort("early")  # It crossed the request's end, and the id is then used again.
    frontend.add("early")
    assert frontend.rows_until_end("early")[-1]["finished_reasons"] == "length"

    for _ in range(2):
        frontend.add("twice", sampling=LONG)
    assert "rid" in frontend.rows_until_end("twice")[-1]["finish_reason_details"]["message"]
    assert not live.pools.busy


def test_control(live, frontend):
    def cached_tokens():
        frontend.add("a", range(100, 140))
        return frontend.rows_until_end("a")[-1]["cached_tokens"]

    assert (cached_tokens(), cached_tokens()) == (0, 32)
    frontend.send(b"\x02", encode(["FlushCacheReqInput", None, None]))
    assert decode(frontend.frame()) == ["FlushCacheReqOutput", None, None, True]
    assert cached_tokens() == 0
    frontend.send(b"\x02", encode([7, "sleep", []]))
    assert decode(frontend.frame())[:3] == ["ControlReplySlim", 7, False]


def test_it_rejoins_a_restarted_frontend_and_announces_its_death(live):
    with socket_folder() as folder, contextlib.ExitStack() as engine:
        with contextlib.closing(Frontend(folder)) as dies_in_the_handshake:
            engine.enter_context(
                live.enter(engine_wire(live.service, dies_in_the_handshake.address))
            )
            dies_in_the_handshake.hear("HELLO")
        with contextlib.closing(Frontend(folder)) as dies_with_a_request:
            dies_with_a_request.accept()
            dies_with_a_request.add("a", sampling=LONG)
            dies_with_a_request.rows()
        with contextlib.closing(Frontend(folder)) as last:
            last.accept()
            wait_until(lambda: not live.pools.busy)
            last.add("b", sampling={"max_new_tokens": 1})
            assert [row["rids"] for row in last.rows()] == ["b"]
            engine.close()
            assert last.frame() == b"ENGINE_CORE_DEAD"


def test_smg_takes_batches_that_only_keep_it_waiting(live, model, monkeypatch):
    """The request starts only after such batches, and is compared with what that same run sent."""
    batches, prepare, send = [], live.service.prepare, link._FrontendLink._send

    def record(self, frame):
        if frame != ENGINE_DEAD:
            batches.append(decode(frame, type=BatchTokenIDOutSlim))
        send(self, frame)

    async def prepare_late(request):
        await until(lambda: len(batches) >= 3)
        return await prepare(request)

    monkeypatch.setattr(link, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(link._FrontendLink, "_send", record)
    monkeypatch.setattr(live.service, "prepare", prepare_late)
    sampling = {"max_new_tokens": 8, "ignore_eos": True, "temperature": 0}
    body = {"model": str(model), "input_ids": [5, 6, 7], "sampling_params": sampling}
    with socket_folder() as folder:
        url = smg_worker_url(folder)
        with (
            live.enter(engine_wire(live.service, handshake_address(f"smg+{url}"))),
            smg(url, model) as gateway,
        ):
            (answer,) = gateway.post("/generate", body)
    sent = [id for batch in batches for row in batch.output_ids for id in row]
    assert not batches[0].rids and len(sent) == 8
    assert answer["output_ids"] == sent
