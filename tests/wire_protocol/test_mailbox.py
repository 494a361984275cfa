import asyncio
import contextlib
import random

import msgspec
import pytest
import uvloop
import zmq

from tests.support.sequences import make_sequence
from wire_protocol.dispatch import Dispatch
from wire_protocol.mailbox import Mailbox, decode, encode
from wire_protocol.outputs import PromptReport, Token, TokenReport
from wire_protocol.ranks import Abort
from wire_protocol.request import WireRequest, WireSamplingParams
from wire_protocol.rooms import Commit, Offer

WIRE_ORDER = """rid http_worker_ipc input_text input_ids sampling_params return_logprob
logprob_start_len top_logprobs_num token_ids_logprob stream input_embeds session_params
custom_logit_processor return_hidden_states created_time bootstrap_host bootstrap_port
bootstrap_room input_multi_ids input_extra_infos input_ids_unpadded multimodal_inputs
validation_error data_parallel_rank"""


def test_the_engine_wires_request_has_that_wires_fields_and_no_others():
    assert list(WireRequest.__struct_fields__) == WIRE_ORDER.split()
    assert len(WireSamplingParams.__struct_fields__) == 29
    params = WireSamplingParams()
    request = WireRequest(input_ids=[5], sampling_params=params, bootstrap_room=2**64 - 1)
    array = msgspec.msgpack.decode(encode(request))
    assert (array[0], array[4], array[18]) == ("TokenizedGenerateReqInput", [5], 2**64 - 1)


def test_only_holders_of_the_secret_are_heard():
    async def check():
        inbox = asyncio.Queue()
        ours, friend, stranger = (Mailbox("127.0.0.1", key) for key in (b"a", b"a", b"b"))
        delivery = asyncio.create_task(ours.deliver(inbox.put_nowait))
        with zmq.Context() as context, context.socket(zmq.PUSH) as plain:
            plain.linger = 0
            plain.connect(f"tcp://{ours.address}")
            plain.send(encode(Abort("plain")))
            stranger.send(ours.address, Abort("stranger"))
            await asyncio.sleep(0.3)
            friend.send(ours.address, Abort("friend"))
            assert await inbox.get() == Abort("friend")
            assert inbox.empty()
        delivery.cancel()
        for mailbox in (ours, friend, stranger):
            mailbox.close()

    asyncio.run(check())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_mailbox_that_gets_the_file_numbers_of_a_closed_one_hears(run):
    async def check():
        with contextlib.closing(Mailbox("127.0.0.1", b"a")) as friend:
            for _ in range(4):
                with contextlib.closing(Mailbox("127.0.0.1", b"a")) as ours:
                    inbox = asyncio.Queue()
                    delivery = asyncio.create_task(ours.deliver(inbox.put_nowait))
                    friend.send(ours.address, Abort("friend"))
                    assert await asyncio.wait_for(inbox.get(), 20) == Abort("friend")
                    delivery.cancel()

    run(check())


def test_damaged_messages_decode_or_are_refused():
    rng, refused = random.Random(0), 0
    commit = Commit(7, PromptReport("r", 0), [TokenReport("r", 0, 0, Token(1, -0.5))], 1.0)
    dispatch = Dispatch(make_sequence(range(9)).request)
    samples = [encode(m) for m in (dispatch, Offer(7, [1, 2], 1), commit)]
    for _ in range(20_000):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            refused += 1
    assert 0 < refused < 20_000
