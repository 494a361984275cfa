"""Packs streams on as few ranks as will hold them, so that the others prefill in long steps.

It ignores roles and pins, so it is never chosen for a pinned request.
"""

from orchestrator.router.policy import thresholds
from orchestrator.router.policy.placement import Candidates, Placement
from orchestrator.router.policy.strategies import colocated


def place(candidates: Candidates) -> Placement | None:
    stats = candidates.load_stats
    packed = candidates.sample_from(stats.packed_ranks)
    fullest_first = sorted(packed, key=candidates.gap_seconds, reverse=True) + stats.spare_ranks
    usable = (rank for rank in fullest_first if rank.matches(None, None))
    is_short = candidates.max_output_tokens <= thresholds.UNPACKED_OUTPUT_TOKENS
    if is_short or not (decode := next(filter(candidates.can_decode, usable), None)):
        return colocated.place(candidates)

    ranks = [rank for rank in candidates.sample(None, None) if decode.can_pull(rank)]
    options = candidates.best_first([*ranks, decode])
    harmless = [option for option in options if _spares_streams(candidates, option)]
    best = (harmless or options)[0]
    if best.prefill.load.prompts:  # The prompt would queue, so time beside streams is worth using.
        best = next((each for each in harmless if _starts_soon(each, candidates.now)), best)
    if best.prefill not in stats.packed_set or not candidates.can_decode(best.prefill):
        best.decode = decode
    return best


def _spares_streams(candidates: Candidates, option: Placement) -> bool:
    """Deep into a long prompt, even the smallest chunk would leave a rank no room for streams."""
    rank = option.prefill
    is_light = option.prompt.min_chunk_seconds <= thresholds.PACKED_CHUNK_SHARE * rank.step_budget
    return option.is_in_time and (is_light or rank not in candidates.load_stats.packed_set)


def _starts_soon(option: Placement, now: float) -> bool:
    """Whether the rank has no queue, and TTFT < PACKED_WAIT_SHARE * time to the deadline."""
    allowed_seconds = thresholds.PACKED_WAIT_SHARE * (option.prompt.deadline - now)
    return not option.prefill.load.prompts and option.first_token - now < allowed_seconds
