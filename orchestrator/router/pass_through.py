"""Places requests that pass through to another engine as JSON, whose tokens the router never sees.

They go through the same placer as any request, and count in the same loads. A prompt is measured
and matched by its bytes, and a rank is assumed to cache the latest prompts that it was sent.
"""

import contextlib
import math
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


class Reservation(NamedTuple):
    prefill: RankView
    decode: RankView
    end_prefill: Callable[[], None]  # Takes the prompt out of the prefill rank's load.


@contextlib.contextmanager
def reserve(
    placer: Placer, prompt: bytes, pins: Pins, whole: bool, now: float
) -> Iterator[Reservation]:
    """Chooses ranks, and counts a request in their loads until the context ends.

    A `whole` request runs both phases on a decode rank. Raises a 503 if a pool is down.
    """
    prompt = prompt[:MATCHED_BYTES]
    tokens, keys = len(prompt) // BYTES_PER_TOKEN, _block_keys(prompt)
    request = TokenizedGenerateReqInput(
        sampling_params=SamplingParams(),
        disagg_prefill_dp_rank=pins.prefill,
        data_parallel_rank=pins.decode,
    )
    demand = Demand(request, tokens, keys, 1, now, math.inf)
    placement = None if whole else placer.place(demand, now)
    chosen = placement.decode if placement else placer.place_decode(demand, now)
    prefill = decode = _require(chosen, Role.DECODE)
    with contextlib.ExitStack() as prefilling:
        if not whole:
            prefill = _require(placement.prefill if placement else None, Role.PREFILL)
            assert placement
            prefill.load.add_prompt(placement.prompt)
            prefilling.callback(prefill.load.prompts.remove, placement.prompt)
            _remember(placer.fleet, prefill, keys)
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


def _require(rank: RankView | None, role: Role) -> RankView:
    """Refuses the placer's fallback to the other pool, whose workers cannot run this phase."""
    if not rank or rank.group.role is not role:
        raise RequestError(f"no {role} worker is up to take this request", status=503)
    return rank


def _block_keys(prompt: bytes) -> list[bytes]:
    """Returns, for each full block, a hash of the prompt up to that block's end."""
    keys, so_far = [], xxhash.xxh3_128()
    for end in range(BLOCK_BYTES, len(prompt) + 1, BLOCK_BYTES):
        so_far.update(prompt[end - BLOCK_BYTES : end])
        keys.append(so_far.digest())
    return keys
