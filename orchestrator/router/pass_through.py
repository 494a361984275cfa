"""Places requests that pass through to another engine as JSON, whose tokens the router never sees.

They go through the same placer as any request, and count in the same loads. A prompt is measured
and matched by its bytes, and a rank is assumed to cache the latest prompts that it was sent.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.policy.pins import Pins
from orchestrator.router.policy.placement import Demand
from orchestrator.router.policy.placer import Placer
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

BYTES_PER_TOKEN, BLOCK_BYTES = 4, 256
MATCHED_BYTES = 1 << 20
REMEMBERED_BLOCKS = 16_384  # For each rank, this is about a million tokens.
# An image takes some hundreds of tokens, however many bytes it has.
_INLINE_FILE = re.compile(rb'(;base64,[^"]{2048})[^"]+')


class Reservation(NamedTuple):
    prefill: RankView
    decode: RankView
    end_prefill: Callable[[], None]  # Takes the prompt out of the prefill rank's load.


@contextlib.contextmanager
def reserve(
    placer: Placer, prompt: bytes, pins: Pins, whole: bool, now: float
) -> Iterator[Reservation]:
    """Chooses ranks, and counts a request in their loads until the context ends.

    A `whole` request runs both phases on a decode rank. Raises a 503 if no ranks can take it.
    """
    prompt = _INLINE_FILE.sub(rb"\1", prompt)[:MATCHED_BYTES]
    tokens, keys = len(prompt) // BYTES_PER_TOKEN, _block_keys(prompt)
    request = TokenizedGenerateReqInput(
        sampling_params=SamplingParams(),
        disagg_prefill_dp_rank=pins.prefill,
        data_parallel_rank=pins.decode,
    )
    demand = Demand(request, tokens, keys, 1, now, math.inf)
    placement = None if whole else placer.place_by_role(demand, now)
    decode = placement.decode if placement else placer.place_decode(demand, now) if whole else None
    if not decode:
        down = [role for role in Role if not placer.fleet.pool(role, None)]
        kind = f"{down[0]} worker" if len(down) == 1 else "worker"
        raise RequestError(f"no {kind} is up to take this request", status=503)
    prefill = placement.prefill if placement else decode
    with contextlib.ExitStack() as prefilling:
        if placement:
            _remember(placer.fleet, prefill, keys)
        if placement and prefill is not decode:  # Only then does the router see a prefill end.
            prefill.load.add_prompt(placement.prompt)
            prefilling.callback(prefill.load.prompts.remove, placement.prompt)
        placer.fleet.move_to_end(prefill, decode)
        decode.load.streams += 1
        decode.load.context += tokens
        try:
            yield Reservation(prefill, decode, prefilling.close)
        finally:
            decode.load.streams -= 1
            decode.load.context -= tokens


def _remember(fleet: Fleet, rank: RankView, keys: list[bytes]) -> None:
    sent, changes = rank.sent_blocks, dict.fromkeys(keys, True)
    for key in reversed(keys):  # In this order, a prefix outlives its continuations.
        sent[key] = None
        sent.move_to_end(key)
    while len(sent) > REMEMBERED_BLOCKS:
        changes[sent.popitem(last=False)[0]] = False
    fleet.prefixes.update(rank, changes)


def _block_keys(prompt: bytes) -> list[bytes]:
    """Returns, for each full block, a hash of the prompt up to that block's end."""
    keys, so_far = [], xxhash.xxh3_128()
    for end in range(BLOCK_BYTES, len(prompt) + 1, BLOCK_BYTES):
        so_far.update(prompt[end - BLOCK_BYTES : end])
        keys.append(so_far.digest())
    return keys
