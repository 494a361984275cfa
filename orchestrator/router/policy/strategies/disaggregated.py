"""Prefills in one pool and hands off to the other. Under `auto`, either may help the other out."""

from orchestrator.router.fleet import RankView
from orchestrator.router.policy.placement import Candidates, Placement
from wire_protocol.ranks import Role


def place(candidates: Candidates) -> Placement | None:
    if not (decode := candidates.decode_rank):
        return None
    ranks = [r for r in _prefill_ranks(candidates, decode) if r is decode or decode.can_pull(r)]
    if not ranks and candidates.pins.prefill is not None:
        return None
    # With the other pool gone, the decode rank runs both phases.
    best = candidates.best_first(ranks or [decode], keep_roles=True)[0]
    if not _skips_handoff(candidates, best.prefill, decode):
        best.decode = decode
        best.fits &= candidates.can_decode(decode)
    return best


def _prefill_ranks(candidates: Candidates, decode: RankView) -> list[RankView]:
    pins = candidates.pins
    if (pin := pins.prefill) is not None:
        return candidates.sample(Role.PREFILL, pin) or candidates.sample(None, pin)
    if candidates.colocate:
        return []
    ranks = candidates.sample(Role.PREFILL, pins.in_prefill_pool(candidates.fleet))
    # An image's steps cannot be cut short, so they would stall a decode rank's streams.
    has_images = candidates.demand.request.multimodal_inputs
    if candidates.disaggregate != "auto" or not pins.are_unset or has_images:
        return ranks
    # Decode ranks compete too, but only a longer cached prefix beats an idle prefill rank. One
    # whose warm-up was slow by chance would otherwise get no prompt from which to learn better.
    idle = [r for r in ranks if not (r.load.prompts or r.load.streams) and decode.can_pull(r)]
    to_beat = max(map(candidates.cached_tokens, idle), default=-1)
    rivals = candidates.sample(Role.DECODE, None)
    return ranks + [rank for rank in rivals if candidates.cached_tokens(rank) > to_beat]


def _skips_handoff(candidates: Candidates, prefill: RankView, decode: RankView) -> bool:
    """Under `auto`, a stream stays if it can, unless it would go from prefill to decode pool."""
    if candidates.disaggregate != "auto" or candidates.pins.decode not in (None, prefill.dp_rank):
        return False
    roles_match = prefill.group.role == Role.PREFILL and decode.group.role == Role.DECODE
    return not (roles_match and candidates.can_decode(decode)) and candidates.can_decode(prefill)
